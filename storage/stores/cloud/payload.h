#pragma once

#include <cstdint>
#include <semaphore>
#include <vector>

#include "storage/stores/store.h"

namespace stepwell::cloud {

// A source that is not in memory is sent through windows of this size. A store has eight.
inline constexpr std::uint64_t kWindowSize = 16 * kMiB;
inline constexpr std::ptrdiff_t kWindowCount = 8;
using WindowBudget = std::counting_semaphore<kWindowCount>;

// The body of a request, which can be read any number of times.
class Payload {
 public:
  explicit Payload(Bytes bytes = {}) : size_(bytes.size()), window_(bytes) {}

  // Part of `source`, with no copy if it is in memory. Otherwise waits for a window of `budget`.
  Payload(const ByteSource& source, std::uint64_t offset, std::uint64_t size, WindowBudget& budget,
          const Clock& clock);
  ~Payload();
  Payload(const Payload&) = delete;
  Payload& operator=(const Payload&) = delete;

  [[nodiscard]] std::uint64_t size() const { return size_; }

  // Some of the bytes from `position` on, valid until the next call; none only at the end.
  [[nodiscard]] Bytes from(std::uint64_t position);

  template <typename Visit>
  void scan(Visit&& visit, std::uint64_t position = 0) {
    while (position < size_) {
      const Bytes piece = from(position);
      visit(piece);
      position += piece.size();
    }
  }

 private:
  const ByteSource* source_ = nullptr;
  WindowBudget* budget_ = nullptr;
  std::uint64_t offset_ = 0;
  std::uint64_t size_ = 0;
  std::vector<std::byte> buffer_;
  std::uint64_t window_start_ = 0;
  Bytes window_;
};

}  // namespace stepwell::cloud
