#pragma once

#include <cstdint>
#include <optional>

#include "base/env.h"

namespace stepwell {

// Tells from repeated readings, and on this process's clock alone, whether someone else's counter
// moves. A reading is nothing if the counter is absent or torn.
class CounterWatch {
 public:
  // The reading was taken between the two instants.
  void observe(std::optional<std::uint64_t> reading, Instant began, Instant ended) {
    const bool changed = reading && reading != value_;
    moved_ = moved_ || (changed && value_);
    if (changed || !since_) since_ = ended;
    if (changed) value_ = reading;
    last_look_ = began;
  }

  // A counter that merely turns up has not moved: NFS may have hidden it until then.
  [[nodiscard]] bool has_moved() const { return moved_; }

  [[nodiscard]] bool stood_still(Duration patience, Duration absence_lag) const {
    return since_ && last_look_ - *since_ >= patience + (value_ ? Duration::zero() : absence_lag);
  }

 private:
  std::optional<std::uint64_t> value_;
  std::optional<Instant> since_;
  Instant last_look_;
  bool moved_ = false;
};

}  // namespace stepwell
