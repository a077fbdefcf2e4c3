#pragma once

#include <stepwell/error.h>

#include <memory>
#include <mutex>
#include <string>

#include "storage/run/checkpoint/absence_wait.h"
#include "storage/run/checkpoint/manifest.h"
#include "storage/stores/store.h"

namespace stepwell {

// A file of a checkpoint, whose every read is checked against the manifest's block hashes.
class VerifiedFile final : public ByteSource {
 public:
  // Throws kDamaged if the file is missing or has another size.
  VerifiedFile(std::shared_ptr<Store> store, const AbsenceWait& wait, FileEntry entry);

  [[nodiscard]] std::uint64_t size() const override { return entry_.size; }
  [[nodiscard]] std::uint64_t preferred_read_size() const override;
  void read_at(std::uint64_t offset, MutableBytes out) const override;

 private:
  // `offset` starts a block, and `out` ends with one or with the file.
  void read_blocks(std::uint64_t offset, MutableBytes out) const;
  void read_inside_block(std::uint64_t offset, MutableBytes out) const;

  std::shared_ptr<Store> store_;  // a source may rely on its store
  FileEntry entry_;
  std::unique_ptr<ByteSource> source_;

  // The last block that was read in part, since the next read often wants the rest.
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const std::string> kept_;
  mutable std::uint64_t kept_offset_ = 0;
};

// Throws kDamaged unless the file exists at its size.
void check_file_size(Store& store, const AbsenceWait& wait, const FileEntry& entry);

// The error for a file of a checkpoint; `fault` continues a sentence that starts with its URL.
[[nodiscard]] Error damaged_file(const Store& store, std::string_view key, std::string_view fault);

}  // namespace stepwell
