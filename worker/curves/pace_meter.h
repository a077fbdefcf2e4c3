#pragma once

#include "coordinator/membership.h"
#include "storage/run/ownership/heartbeat.h"
#include "worker/curves/slow_ranks.h"

namespace stepwell {

// Works out from the ranks' beats how fast each of them goes, for `stepwell status`.
class PaceMeter {
 public:
  PaceMeter(int ranks, std::int64_t first_step, Instant now);

  void observe(int rank, const to_master::Beat& beat, Instant now);

  [[nodiscard]] SlowRanks& slow_ranks() { return slow_ranks_; }

  // Fills in the ranks and the mean step time.
  void describe(const Membership& members, Instant now, Heartbeat& heartbeat) const;

 private:
  // Taken when the step has moved.
  struct Sample {
    Instant at;
    std::int64_t step = 0;
    Pace pace;
  };
  // The times are means from `start` to `last`.
  struct Window {
    Sample start;
    Sample next_start;
    Sample last;
    std::int64_t moves = 0;
  };

  Sample first_;                 // of the job's mean
  std::vector<Window> windows_;  // by rank
  SlowRanks slow_ranks_;
};

}  // namespace stepwell
