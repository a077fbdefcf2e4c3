#include "storage/run/curves/event_folder.h"

#include <algorithm>
#include <ranges>

#include "base/text.h"

namespace stepwell {
namespace {

constexpr std::string_view kEventPrefix = "events.out.tfevents.";

// TensorBoard keeps every file open, but a bucket takes the whole of one with each change.
constexpr std::size_t kFullOnDisk = 4 * kMiB;
constexpr std::size_t kFullInBucket = 512 * kKiB;

// Google Cloud Storage takes one write a second to an object.
constexpr Duration kObjectRest = std::chrono::seconds(1);

std::string event_file_name(const EventSource& source, std::int64_t part) {
  return fmt::format("{}{:012}.{}.{:06}.{}", kEventPrefix, source.number, source.token, part,
                     source.from);
}

std::optional<EventSource> source_of(std::string_view name) {
  if (!name.starts_with(kEventPrefix)) return std::nullopt;
  std::vector<std::string> fields;
  for (const auto field : std::views::split(name.substr(kEventPrefix.size()), '.')) {
    fields.emplace_back(field.begin(), field.end());
  }
  if (fields.size() != 4) return std::nullopt;
  const auto number = [&](std::size_t i) { return parse_integer(fields[i]).value_or(0); };
  EventSource source{number(0), fields[1], number(3)};
  const bool sound = fields[0].size() == 12 && source.number > 0 && source.from >= 0 &&
                     is_valid_key(name) && event_file_name(source, number(2)) == name;
  return sound ? std::optional(std::move(source)) : std::nullopt;
}

}  // namespace

std::vector<EventFile> list_event_files(Store& store, std::string_view folder) {
  std::vector<EventFile> files;
  for (const ListItem& item : store.list(folder, {})) {
    std::optional<EventSource> source = source_of(item.name);
    if (!source || item.is_folder) continue;
    files.push_back({fmt::format("{}/{}", folder, item.name), item.size, std::move(*source)});
  }
  return files;
}

std::vector<EventFile> still_shown(std::vector<EventFile> files) {
  for (std::size_t i = files.size(); i-- > 1;) {
    const EventFile& next = files[i];
    const bool same_writer = files[i - 1].source.token == next.source.token;
    files[i - 1].below = same_writer ? next.below : std::min(next.below, next.source.from);
  }
  std::erase_if(files, [](const EventFile& file) { return file.below <= file.source.from; });
  return files;
}

std::vector<CurveRow> read_rows(Store& store, const EventFile& file) {
  std::vector<CurveRow> rows = decode_rows(store.read(file.key, kMaxEventFileBytes).value_or(""));
  std::erase_if(rows, [&](const CurveRow& row) { return row.step >= file.below; });
  return rows;
}

EventWriter::EventWriter(std::shared_ptr<Store> store, Env env, std::string folder,
                         EventSource source)
    : store_(std::move(store)),
      env_(std::move(env)),
      folder_(std::move(folder)),
      source_(std::move(source)) {
  append_file_version(content_, env_.clock->unix_ms());
  append_restart(content_, env_.clock->unix_ms(), source_.from);
}

void EventWriter::add(const CurveRow& row) {
  if (stored_ == content_.size()) {
    const bool leave = store_->is_local() ? stored_ >= kFullOnDisk
                                          : stored_ >= kFullInBucket ||
                                                env_.clock->now() - stored_at_ < kObjectRest;
    if (leave) {
      ++part_;
      stored_ = 0;
      content_.clear();
      append_file_version(content_, env_.clock->unix_ms());
    }
  }
  append_row(content_, row);
}

void EventWriter::flush() {
  if (stored_ == content_.size()) return;
  store_->extend(fmt::format("{}/{}", folder_, event_file_name(source_, part_)), content_);
  stored_ = content_.size();
  stored_at_ = env_.clock->now();
}

}  // namespace stepwell
