#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "base/error.h"
#include "coordinator/messages.h"

namespace stepwell {

// A rank's side of agreeing on a step. Asked by the master, each rank promises not to go past a
// step that lies a little ahead of it. The master picks the largest, which no rank can have passed.
// The answer normally arrives first, so the step loop does not wait.
class StepGate {
 public:
  // `step` is the last one that the rank went past.
  [[nodiscard]] to_master::Promise promise(std::int64_t step, Duration recent_step) {
    constexpr Duration kRoundTrip = std::chrono::milliseconds(20);
    constexpr std::int64_t kMaxLead = 64;
    const std::int64_t lead = recent_step > Duration::zero() ? kRoundTrip / recent_step : 0;
    STEPWELL_CHECK(!promised_);  // the master holds one ballot at a time
    if (!closed_) promised_ = step + 1 + std::min(lead, kMaxLead);
    return {promised_};
  }

  void decided(to_rank::Decision decision) {
    // Or this rank may have passed the step already.
    STEPWELL_CHECK(promised_ ? decision.step >= *promised_ : closed_);
    promised_.reset();
    decisions_.push_back(std::move(decision));
  }

  // The rank has left its loop, and will reach no further step.
  void close() { closed_ = true; }

  [[nodiscard]] bool must_wait(std::int64_t step) const { return promised_ && step >= *promised_; }

  // The decisions that fall due at `step`, in the order made.
  [[nodiscard]] std::vector<to_rank::Decision> pass(std::int64_t step) {
    STEPWELL_CHECK(!closed_ && !must_wait(step));
    std::vector<to_rank::Decision> due;
    for (const to_rank::Decision& decision : decisions_) {
      if (decision.step <= step) due.push_back(decision);
    }
    std::erase_if(decisions_, [&](const auto& decision) { return decision.step <= step; });
    return due;
  }

 private:
  std::optional<std::int64_t> promised_;
  std::vector<to_rank::Decision> decisions_;
  bool closed_ = false;
};

}  // namespace stepwell
