#pragma once

#include <algorithm>
#include <string_view>
#include <utility>

#include "storage/stores/store.h"

namespace stepwell {

// Outwaits a store's stale answers about files that were all written before this object was made.
// The lag runs from then, so any number of missing files cost one wait.
class AbsenceWait {
 public:
  AbsenceWait(const Store& store, Env env)
      : store_(store), env_(std::move(env)), since_(env_.clock->now()) {}

  // Calls `look` until it returns true; false if it does not even once the lag has passed.
  template <typename Look>
  [[nodiscard]] bool until(std::string_view key, const Look& look) const {
    constexpr Duration kLongestPause = std::chrono::seconds(2);
    Duration pause = std::chrono::milliseconds(50);
    bool told = false;
    while (true) {
      const Instant asked = env_.clock->now();
      if (look()) return true;
      const Duration left = since_ + store_.absence_lag() - asked;
      if (left <= Duration::zero()) return false;
      if (pause == kLongestPause && !std::exchange(told, true)) {
        env_.log.info("{} is not visible yet; waiting up to {} for the file system's cache",
                      store_.url(key), format_duration(left));
      }
      env_.clock->sleep(std::min(pause, left));
      pause = std::min(pause * 2, kLongestPause);
    }
  }

 private:
  const Store& store_;
  Env env_;
  Instant since_;
};

}  // namespace stepwell
