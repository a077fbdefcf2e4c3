#include "storage/run/checkpoint/file_writer.h"

#include <future>

#include "base/error.h"

namespace stepwell {
namespace {

// From this size on, a second thread hashes while the first waits for storage.
constexpr std::uint64_t kHashAsideFrom = 16 * kMiB;

// Hashes the blocks that `file` still lacks, or only up to the first that differs from `like`.
void hash_blocks(FileEntry& file, const ByteSource& source, const FileWriter::Inspect& inspect,
                 const FileEntry* like = nullptr) {
  std::vector<std::byte> scratch(source.data() == nullptr ? file.block_size : 0);
  for (std::uint64_t at = file.blocks.size() * file.block_size; at < file.size;
       at += file.block_size) {
    const std::uint64_t size = std::min(file.block_size, file.size - at);
    if (!scratch.empty()) source.read_at(at, {scratch.data(), size});
    const Bytes block(scratch.empty() ? source.data() + at : scratch.data(), size);
    if (inspect) inspect(at, block);
    file.blocks.push_back(hash_bytes(block));
    if (like != nullptr && file.blocks.back() != like->blocks[file.blocks.size() - 1]) return;
  }
}

}  // namespace

void FileWriter::begin_save(bool last_was_published) {
  if (last_was_published) published_.push_back(std::move(current_));
  while (std::ssize(published_) > copies_) published_.pop_front();
  current_.clear();
}

FileEntry FileWriter::write(Store& store, const std::string& path, FileEntry::Role role,
                            const ByteSource& source, const Inspect& inspect,
                            std::span<const Hash> known) {
  FileEntry file{.path = path, .role = role, .size = source.size()};
  file.blocks.assign(known.begin(), known.end());
  Written* before = earlier(file);
  if (before != nullptr) hash_blocks(file, source, inspect, &before->entry);
  if (before == nullptr || file.blocks != before->entry.blocks ||
      !duplicate(store, *before, path)) {
    auto hashed =
        std::async(file.size < kHashAsideFrom ? std::launch::deferred : std::launch::async,
                   [&] { hash_blocks(file, source, inspect); });
    store.write(path, source);
    hashed.get();
  }
  if (copies_ > 0 && file.size >= kLeastReused) {
    if (auto version = store.version(path)) {
      current_[std::string(file.path_in_folder())] = {file, std::move(*version)};
    }
  }
  return file;
}

FileWriter::Written* FileWriter::earlier(const FileEntry& file) {
  if (copies_ == 0 || std::ssize(published_) < copies_) return nullptr;
  const auto found = published_.front().find(file.path_in_folder());
  const bool fits = found != published_.front().end() && found->second.entry.size == file.size;
  return fits ? &found->second : nullptr;
}

bool FileWriter::duplicate(Store& store, Written& from, const std::string& path) {
  try {
    // What has been written to since must not pass into a new checkpoint.
    if (store.version(from.entry.path) != from.version || !store.duplicate(from.entry.path, path))
      return false;
    // A link makes both names young, and the next save comes back here if this one fails.
    from.version = store.version(from.entry.path).value_or("");
    return true;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInterrupted) throw;
    log_.warn("{}; the file is written in full", error.what());
    return false;
  }
}

}  // namespace stepwell
