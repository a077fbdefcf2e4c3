#include "storage/run/checkpoint/verified_file.h"

#include <algorithm>

#include "base/error.h"

namespace stepwell {
namespace {

template <typename Measure>
void await_size(const Store& store, const AbsenceWait& wait, const FileEntry& entry,
                const Measure& measure) {
  std::optional<std::uint64_t> size;
  if (wait.until(entry.path, [&] { return (size = measure()) == entry.size; })) return;
  if (!size) throw damaged_file(store, entry.path, "is missing");
  throw damaged_file(
      store, entry.path,
      fmt::format("{}: it has {} bytes, but its manifest records {}",
                  *size < entry.size ? "is truncated" : "is too long", *size, entry.size));
}

}  // namespace

Error damaged_file(const Store& store, std::string_view key, std::string_view fault) {
  return make_error(ErrorCode::kDamaged, "{} {}; restore it from a copy or use another checkpoint",
                    store.url(key), fault);
}

void check_file_size(Store& store, const AbsenceWait& wait, const FileEntry& entry) {
  await_size(store, wait, entry, [&] { return store.size(entry.path); });
}

VerifiedFile::VerifiedFile(std::shared_ptr<Store> store, const AbsenceWait& wait, FileEntry entry)
    : store_(std::move(store)), entry_(std::move(entry)) {
  await_size(*store_, wait, entry_, [&] {
    source_ = store_->open(entry_.path);
    return source_ ? std::optional(source_->size()) : std::nullopt;
  });
}

std::uint64_t VerifiedFile::preferred_read_size() const { return source_->preferred_read_size(); }

void VerifiedFile::read_at(std::uint64_t offset, MutableBytes out) const {
  STEPWELL_CHECK(offset <= size() && out.size() <= size() - offset);
  const std::uint64_t block = entry_.block_size;
  const std::uint64_t end = offset + out.size();
  const std::uint64_t whole_end = end == size() ? end : end - end % block;
  while (!out.empty()) {
    const bool whole = offset % block == 0 && offset < whole_end;
    const std::uint64_t length =
        whole ? whole_end - offset : std::min(out.size(), block - offset % block);
    if (whole) {
      read_blocks(offset, out.first(length));
    } else {
      read_inside_block(offset, out.first(length));
    }
    offset += length;
    out = out.subspan(length);
  }
}

void VerifiedFile::read_blocks(std::uint64_t offset, MutableBytes out) const {
  bool vanished = false;
  try {
    source_->read_at(offset, out);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotFound) throw;
    vanished = true;
  }
  if (vanished) {
    throw damaged_file(*store_, entry_.path, "went missing or was cut short while it was read");
  }
  for (std::uint64_t at = 0; at < out.size(); at += entry_.block_size) {
    const Bytes block = out.subspan(at, std::min(entry_.block_size, out.size() - at));
    if (hash_bytes(block) == entry_.blocks[(offset + at) / entry_.block_size]) continue;
    throw damaged_file(*store_, entry_.path,
                       fmt::format("is altered: bytes {} to {} fail their hash", offset + at,
                                   offset + at + block.size() - 1));
  }
}

void VerifiedFile::read_inside_block(std::uint64_t offset, MutableBytes out) const {
  const std::uint64_t start = offset - offset % entry_.block_size;
  std::unique_lock lock(mutex_);
  std::shared_ptr<const std::string> block = kept_offset_ == start ? kept_ : nullptr;
  lock.unlock();
  if (!block) {
    auto fresh = std::make_shared<std::string>(std::min(entry_.block_size, size() - start), '\0');
    read_blocks(start, std::as_writable_bytes(std::span(*fresh)));
    lock.lock();
    kept_ = block = fresh;
    kept_offset_ = start;
    lock.unlock();
  }
  std::copy_n(bytes_of(*block).data() + (offset - start), out.size(), out.data());
}

}  // namespace stepwell
