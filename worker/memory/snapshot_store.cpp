#include "worker/memory/snapshot_store.h"

#include "base/error.h"

namespace stepwell::memory {
namespace {

class FetchedFile final : public ByteSource {
 public:
  FetchedFile(Extent extent, SnapshotStore::Fetch fetch)
      : extent_(extent), fetch_(std::move(fetch)) {}

  [[nodiscard]] std::uint64_t size() const override { return extent_.size; }
  [[nodiscard]] std::uint64_t preferred_read_size() const override { return 4 * kMiB; }
  void read_at(std::uint64_t offset, MutableBytes out) const override {
    fetch_(extent_.rank, extent_.offset + offset, out);
  }

 private:
  Extent extent_;
  SnapshotStore::Fetch fetch_;
};

}  // namespace

std::string SnapshotStore::url(std::string_view key) const { return fmt::format("memory:{}", key); }

Store::Created SnapshotStore::create(std::string_view key, std::string_view content) {
  return held_.emplace(key, content).second ? Created::kYes : Created::kAlreadyExists;
}

void SnapshotStore::put(std::string_view key, std::string_view content) {
  held_[std::string(key)] = content;
}

void SnapshotStore::write(std::string_view key, const ByteSource& source) {
  const std::byte* const start = source.data();
  STEPWELL_CHECK(start != nullptr);
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(start) - reinterpret_cast<std::uintptr_t>(buffer_.data());
  if (offset >= buffer_.size()) return put(key, text_of({start, source.size()}));
  extents_[std::string(key)] = {rank_, offset, source.size()};
}

std::optional<std::string> SnapshotStore::read(std::string_view key, std::uint64_t limit) {
  return read_whole(*this, key, limit);
}

std::unique_ptr<ByteSource> SnapshotStore::open(std::string_view key) {
  if (const auto found = held_.find(std::string(key)); found != held_.end()) {
    return std::make_unique<MemorySource>(bytes_of(found->second));
  }
  const auto found = extents_.find(std::string(key));
  return found == extents_.end() ? nullptr : std::make_unique<FetchedFile>(found->second, fetch_);
}

std::optional<std::uint64_t> SnapshotStore::size(std::string_view key) {
  const std::unique_ptr<ByteSource> file = open(key);
  return file ? std::optional(file->size()) : std::nullopt;
}

}  // namespace stepwell::memory
