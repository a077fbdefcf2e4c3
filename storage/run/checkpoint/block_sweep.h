#pragma once

#include <memory>

#include "storage/run/checkpoint/piece_copy.h"
#include "storage/run/checkpoint/verified_file.h"

namespace stepwell {

// Grows to the largest window that was asked for, and is not cleared.
class WindowBuffer {
 public:
  [[nodiscard]] MutableBytes get(std::size_t size) {
    if (size > size_) {
      bytes_.reset();
      bytes_ = std::make_unique_for_overwrite<std::byte[]>(size);
      size_ = size;
    }
    return {bytes_.get(), size};
  }

 private:
  std::unique_ptr<std::byte[]> bytes_;
  std::size_t size_ = 0;
};

[[nodiscard]] std::vector<bool> blocks_wanted(const FileEntry& file,
                                              const std::vector<PieceCopy>& copies);

// Reads the wanted blocks in order, neighbours together, and hands each window to the copies.
void sweep(const VerifiedFile& source, std::uint64_t block_size, const std::vector<bool>& wanted,
           std::vector<PieceCopy> copies, WindowBuffer& scratch);

}  // namespace stepwell
