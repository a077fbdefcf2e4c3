#include "storage/run/checkpoint/names.h"

#include "base/error.h"
#include "base/text.h"
#include "storage/stores/store.h"

namespace stepwell {
namespace {

constexpr std::size_t kMaxTensorName = 4096;
constexpr std::size_t kMaxSideFileName = 255;
constexpr std::size_t kShownOfBadName = 80;

// In `pattern`, '#' stands for five digits or more.
bool matches(std::string_view text, std::string_view pattern) {
  for (const char wanted : pattern) {
    const std::size_t digits = std::min(text.size(), text.find_first_not_of("0123456789"));
    if (wanted == '#' ? digits < 5 : !text.starts_with(wanted)) return false;
    text.remove_prefix(wanted == '#' ? digits : 1);
  }
  return text.empty();
}

std::string region_text(const Region& region) {
  if (const auto* flat = std::get_if<FlatRange>(&region)) {
    return fmt::format("flat[{}:{}]", flat->begin, flat->begin + flat->count);
  }
  const Box& box = std::get<Box>(region);
  std::string text = "[";
  for (std::size_t d = 0; d < box.start.size(); ++d) {
    text += fmt::format("{}{}:{}", d > 0 ? "," : "", box.start[d], box.start[d] + box.extent[d]);
  }
  return text + "]";
}

}  // namespace

std::string shard_name(Section section, int number, int count) {
  return fmt::format("{}-{:05}-of-{:05}.safetensors",
                     section == Section::kModel ? "model" : "state/state", number, count);
}

std::string frozen_name(Section section, int number, int count, int part) {
  std::string name = shard_name(section, number, count);
  return name.insert(name.rfind('.'), fmt::format("-frozen-{:05}", part));
}

std::string table_name(std::size_t number) {
  return fmt::format("tables/pieces-{:05}.json", number);
}

std::string rank_table_name(int rank, int ranks) {
  return fmt::format("tables/shards-{:05}-of-{:05}.json", rank + 1, ranks);
}

int reader_of_rank(int rank, int ranks, int readers) {
  return static_cast<int>(std::int64_t{rank} * readers / ranks);
}

int reader_of_file(std::string_view path, int readers) {
  constexpr std::string_view kOf = "-of-";
  const std::size_t of = path.rfind(kOf);
  if (of == std::string_view::npos) return 0;
  const std::string_view before = path.substr(0, of);
  const std::string_view after = path.substr(of + kOf.size());
  const std::int64_t number = parse_integer(before.substr(before.rfind('-') + 1)).value_or(0);
  const std::int64_t count = parse_integer(after.substr(0, after.find_first_of("-."))).value_or(0);
  if (number < 1 || number > count || !std::in_range<int>(count)) return 0;
  return reader_of_rank(static_cast<int>(number - 1), static_cast<int>(count), readers);
}

bool is_checkpoint_file(std::string_view path_in_folder) {
  return path_in_folder == kManifestName || path_in_folder == kIndexName ||
         path_in_folder == kSingleModelName || path_in_folder == kTensorTableName ||
         matches(path_in_folder, "tables/shards-#-of-#.json") ||
         matches(path_in_folder, "model-#-of-#.safetensors") ||
         matches(path_in_folder, "state/state-#-of-#.safetensors") ||
         matches(path_in_folder, "model-#-of-#-frozen-#.safetensors") ||
         matches(path_in_folder, "state/state-#-of-#-frozen-#.safetensors") ||
         matches(path_in_folder, "tables/pieces-#.json");
}

void check_side_file_name(std::string_view name) {
  const std::string shown = printable(name.substr(0, kShownOfBadName));
  if (!is_valid_key(name) || name.find('/') != std::string_view::npos || !is_utf8(name) ||
      name.size() > kMaxSideFileName) {
    throw invalid(
        "'{}' cannot name a side file; use a plain file name of up to {} bytes with "
        "no folder, such as config.json",
        shown, kMaxSideFileName);
  }
  // Some file systems ignore letter case.
  const std::string lower = to_lower(name);
  if (is_checkpoint_file(lower) || lower == "state" || lower == "tables" ||
      lower.starts_with(".nfs") || lower.ends_with(".stepwell-tmp")) {
    throw invalid(
        "'{}' cannot name a side file, because stepwell uses that name itself; "
        "choose another",
        shown);
  }
}

void check_tensor_name(std::string_view name) {
  const bool reserved = name == "__metadata__" || name.starts_with(kDerivedNamePrefix);
  if (!reserved && !name.empty() && name.size() <= kMaxTensorName && is_utf8(name)) return;
  throw invalid("'{}' cannot name a tensor: {}", printable(name.substr(0, kShownOfBadName)),
                reserved ? "the storage format reserves it; choose another name"
                         : fmt::format("a name is 1 to {} bytes of UTF-8", kMaxTensorName));
}

std::string describe_tensor(const TensorSpec& spec) {
  return fmt::format("tensor '{}'{}", printable(spec.name),
                     spec.per_rank ? fmt::format(" of rank {}", spec.per_rank->rank) : "");
}

std::string describe_spec(const TensorSpec& spec) {
  return fmt::format(
      "{} {} in the {}{}", dtype_name(spec.dtype), format_shape(spec.shape),
      spec.section == Section::kModel ? "model" : "state",
      spec.aliases.empty() ? "" : ", tied to " + printable(join(spec.aliases, ", ")));
}

bool keeps_its_name(const TensorSpec& spec, const Region& region) {
  return !spec.per_rank && is_whole(spec, region);
}

std::string stored_name(const TensorSpec& spec, const Region& region) {
  if (keeps_its_name(spec, region)) return spec.name;
  return fmt::format("{}/{}/{}/{}", kDerivedNamePrefix,
                     spec.per_rank ? fmt::format("rank{}", spec.per_rank->rank) : "shared",
                     is_whole(spec, region) ? "whole" : region_text(region), spec.name);
}

Shape stored_shape(const TensorSpec& spec, const Region& region) {
  if (is_whole(spec, region)) return spec.shape;
  if (const auto* box = std::get_if<Box>(&region)) return box->extent;
  return {std::get<FlatRange>(region).count};
}

}  // namespace stepwell
