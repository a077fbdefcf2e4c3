#include "storage/stores/cloud/payload.h"

#include <algorithm>

namespace stepwell::cloud {

Payload::Payload(const ByteSource& source, std::uint64_t offset, std::uint64_t size,
                 WindowBudget& budget, const Clock& clock)
    : source_(&source), offset_(offset), size_(size) {
  if (source.data() != nullptr) {
    window_ = Bytes(source.data() + offset, size);
    return;
  }
  // Every holder's request has a deadline, so this wait has one too.
  while (!budget.try_acquire()) clock.sleep(std::chrono::milliseconds(2));
  budget_ = &budget;
}

Payload::~Payload() {
  buffer_ = std::vector<std::byte>();
  if (budget_ != nullptr) budget_->release();
}

Bytes Payload::from(std::uint64_t position) {
  if (position >= size_) return {};
  if (position < window_start_ || position - window_start_ >= window_.size()) {
    window_ = {};
    buffer_.resize(std::min(kWindowSize, size_));
    window_start_ = position - (position % kWindowSize);
    const auto filled = MutableBytes(buffer_).first(std::min(kWindowSize, size_ - window_start_));
    source_->read_at(offset_ + window_start_, filled);
    window_ = filled;
  }
  return window_.subspan(position - window_start_);
}

}  // namespace stepwell::cloud
