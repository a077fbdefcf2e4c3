#include "tools/copy/transfer.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "base/page_buffer.h"
#include "storage/run/checkpoint/checkpoint_reader.h"
#include "storage/run/checkpoint/verified_file.h"

namespace stepwell {
namespace {

constexpr std::uint64_t kLargestRead = 128 * kMiB;

using Advance = std::function<void(std::uint64_t)>;

class CountedSource final : public ByteSource {
 public:
  CountedSource(const ByteSource& source, Advance advance)
      : source_(source), advance_(std::move(advance)) {}

  [[nodiscard]] std::uint64_t size() const override { return source_.size(); }
  [[nodiscard]] std::uint64_t preferred_read_size() const override {
    return source_.preferred_read_size();
  }

  void read_at(std::uint64_t offset, MutableBytes out) const override {
    source_.read_at(offset, out);
    // A store that retries reads some bytes twice.
    const std::uint64_t before = std::min(size(), read_.fetch_add(out.size()));
    advance_(std::min(out.size(), size() - before));
  }

 private:
  const ByteSource& source_;
  Advance advance_;
  mutable std::atomic<std::uint64_t> read_ = 0;
};

void read_through(const ByteSource& source, const Advance& advance) {
  if (source.size() == 0) return;
  const PageBuffer buffer(std::min({source.size(), source.preferred_read_size(), kLargestRead}));
  const MutableBytes window = buffer.bytes();
  for (std::uint64_t offset = 0; offset < source.size(); offset += window.size()) {
    const MutableBytes part = window.first(std::min(window.size(), source.size() - offset));
    source.read_at(offset, part);
    advance(part.size());
  }
}

bool reads_back(const Transfer& transfer, const FileEntry& file, const Advance& advance) {
  try {
    read_through(VerifiedFile(transfer.to, AbsenceWait(*transfer.to, transfer.env), file), advance);
    return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDamaged) throw;
    return false;
  }
}

Error not_as_written(const Store& store, std::string_view key) {
  return make_error(ErrorCode::kStorage,
                    "{} does not read back as it was written, so its checkpoint is not published "
                    "there; test that storage with `stepwell doctor`, then copy again",
                    store.url(key));
}

bool is_held(const RunState& run, const std::string& path) {
  const auto holder = checkpoint_of_path(path);
  return run.used_files.contains(path) || (holder && run.find(*holder) != nullptr);
}

// A whole file is never replaced: it may be all that an earlier try got done.
void place_file(const Transfer& transfer, const FileEntry& file, bool held,
                const std::function<std::unique_ptr<ByteSource>()>& open) {
  const Transfer::Count& count = transfer.count;
  if (const auto size = transfer.to->size(file.path); size || held) {
    if (size == file.size && reads_back(transfer, file, [&](std::uint64_t) { count(0, 0); }) &&
        transfer.to->touch(file.path)) {
      return count(file.size, file.size);
    }
    if (held) throw not_as_written(*transfer.to, file.path);
    transfer.to->remove({file.path});
  }
  const std::unique_ptr<ByteSource> source = open();
  transfer.to->write(file.path,
                     CountedSource(*source, [&](std::uint64_t bytes) { count(bytes, 0); }));
  if (!reads_back(transfer, file, [&](std::uint64_t bytes) { count(0, bytes); })) {
    throw not_as_written(*transfer.to, file.path);
  }
}

}  // namespace

void Transfer::copy(const entry::Publish& checkpoint, const RunState& held) const {
  CheckpointReader reader(from, env, checkpoint.id, checkpoint.manifest_hash);
  for (std::size_t index = 0; index < reader.manifest().files.size(); ++index) {
    const FileEntry& file = reader.manifest().files[index];
    place_file(*this, file, is_held(held, file.path), [&] { return reader.open_file(index); });
  }
  const std::string key = fmt::format("{}/{}", checkpoint.id.folder(), kManifestName);
  const Bytes text = bytes_of(reader.manifest_text());
  place_file(*this, hash_file(key, FileEntry::Role::kSide, text), false,
             [&] { return std::make_unique<MemorySource>(text); });
}

void Transfer::check_source(const entry::Publish& checkpoint) const {
  CheckpointReader reader(from, env, checkpoint.id, checkpoint.manifest_hash);
  for (std::size_t index = 0; index < reader.manifest().files.size(); ++index) {
    read_through(*reader.open_file(index), [&](std::uint64_t) { count(0, 0); });
  }
}

void Transfer::discard(const entry::Publish& checkpoint) const {
  const std::string folder = checkpoint.id.folder();
  std::vector<std::string> keys;
  for (const ListItem& item : to->list(folder, {.recursive = true})) {
    if (is_checkpoint_file(item.name) || std::ranges::count(checkpoint.side_files, item.name) > 0) {
      keys.push_back(folder + '/' + item.name);
    }
  }
  to->remove(keys);
  to->tidy(folder);
}

}  // namespace stepwell
