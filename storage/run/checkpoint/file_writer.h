#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>

#include "storage/run/checkpoint/manifest.h"
#include "storage/stores/store.h"

namespace stepwell {

// Hashes and durably writes one rank's files, save after save. A file that an earlier checkpoint
// has byte for byte is duplicated by the store, and not sent again. For one thread.
class FileWriter {
 public:
  // Smaller files are always written.
  static constexpr std::uint64_t kLeastReused = 4 * kMiB;

  // A file is taken from the checkpoint `copies` back, so that this many in a row have no byte on
  // the disk in common. With 0, none is.
  explicit FileWriter(int copies = 0, Logger log = Logger())
      : copies_(copies), log_(std::move(log)) {}

  // Only the files of a save that was published are sure to stay.
  void begin_save(bool last_was_published);

  // Sees each block while hashing has it in the cache, on any thread. A throw fails the write.
  using Inspect = std::function<void(std::uint64_t offset, Bytes block)>;

  // Blocks whose hashes are `known`, from the first on, are neither hashed nor inspected.
  [[nodiscard]] FileEntry write(Store& store, const std::string& path, FileEntry::Role role,
                                const ByteSource& source, const Inspect& inspect = {},
                                std::span<const Hash> known = {});

 private:
  struct Written {
    FileEntry entry;
    std::string version;
  };
  using Save = std::map<std::string, Written, std::less<>>;  // by path in the folder

  [[nodiscard]] Written* earlier(const FileEntry& file);
  [[nodiscard]] bool duplicate(Store& store, Written& from, const std::string& path);

  int copies_;
  Logger log_;
  std::deque<Save> published_;  // oldest first
  Save current_;
};

}  // namespace stepwell
