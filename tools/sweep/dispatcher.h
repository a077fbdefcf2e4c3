#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "storage/run/ownership/counter_watch.h"
#include "tools/sweep/messages.h"

namespace stepwell::sweep {

struct SweepTally {
  int trials = 0;
  int completed = 0;
  int skipped = 0;
  int failed = 0;
  int elsewhere = 0;  // left to other tasks of a Slurm array

  [[nodiscard]] int settled() const { return completed + skipped + failed + elsewhere; }
  [[nodiscard]] int unfinished() const { return trials - settled(); }
};

// Decides which trial a free slot looks at next. It has no I/O, thread or clock.
class Dispatcher {
 public:
  // With `leave_held`, a trial that a living sweep is running is not waited for.
  Dispatcher(std::vector<TrialOrder> trials, bool leave_held);

  [[nodiscard]] std::optional<TrialOrder> next(Instant now);
  void take(const TrialReport& report, Instant now);

  // The slot that had this trial is gone.
  void give_back(int index);

  // Hands out no more.
  void stop() { stopping_ = true; }

  [[nodiscard]] bool stopping() const { return stopping_; }
  [[nodiscard]] bool done() const;
  [[nodiscard]] bool only_waiting() const { return fresh_.empty() && !held_.empty(); }
  [[nodiscard]] const SweepTally& tally() const { return tally_; }
  [[nodiscard]] const std::string& name(int index) const { return trials_.at(index).name; }

 private:
  struct HolderWatch {
    std::int64_t record = 0;
    CounterWatch counter{};
    std::optional<Instant> seen_dead{};
  };

  void watch(const TrialReport& report, Instant asked, Instant now);

  std::vector<TrialOrder> trials_;
  bool leave_held_;
  std::deque<int> fresh_;
  std::multimap<Instant, int> held_;  // by when to look again
  std::map<int, Instant> out_;        // with the slots, since when
  std::map<int, HolderWatch> watches_;
  SweepTally tally_;
  bool stopping_ = false;
};

}  // namespace stepwell::sweep
