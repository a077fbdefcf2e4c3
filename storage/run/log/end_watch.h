#pragma once

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "storage/stores/store.h"

namespace stepwell {

// A purge frees the numbers of old entries, so a reader that has been away can take a gap for the
// log's end, or an entry that a stalled writer made in it for the real one. This tells whether it
// saw the real end so lately that no entry can have been both made and purged since.
class EndWatch {
 public:
  // By two clocks, since the steady one stands still while its host is suspended.
  struct Moment {
    Instant steady;
    std::int64_t unix_ms = 0;

    explicit Moment(const Clock& clock) : steady(clock.now()), unix_ms(clock.unix_ms()) {}
  };

  void saw_end_at(Moment moment) { seen_ = moment; }

  // Past this time the log is listed. That takes a request in a bucket, and grows with the number
  // of `entries` on a file system.
  [[nodiscard]] bool is_recent(const Store& store, const Clock& clock, std::int64_t entries) const {
    using namespace std::chrono_literals;
    if (!seen_) return false;
    const Duration limit =
        std::clamp<Duration>(entries * 400us, store.is_local() ? 100ms : 2s, 1min);
    const Moment now(clock);
    return now.steady - seen_->steady < limit &&
           1ms * std::abs(now.unix_ms - seen_->unix_ms) < limit;
  }

 private:
  std::optional<Moment> seen_;
};

}  // namespace stepwell
