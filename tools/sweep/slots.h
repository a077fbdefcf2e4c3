#pragma once

#include <thread>
#include <vector>

#include "tools/sweep/attempt.h"
#include "tools/sweep/queue.h"

namespace stepwell::sweep {

// The threads of one process that each run a trial at a time.
class Slots {
 public:
  Slots(const std::string& root, int count, int threads_each, int rank, SweepInbox& reports);

  // Stops the trials that still run, and waits for them.
  ~Slots();
  Slots(const Slots&) = delete;
  Slots& operator=(const Slots&) = delete;

  void give(TrialOrder order) { orders_.push(std::move(order)); }
  void stop(bool kill);

  // Whether this host sees that a sweep has begun the trial. True if that cannot be told.
  [[nodiscard]] bool sees_trial(const std::string& name) const;

 private:
  void work(const SlotPlace& place, int rank, SweepInbox& reports);
  void close();

  SweepSite site_;
  Queue<std::optional<TrialOrder>> orders_;  // nothing ends a thread
  std::vector<std::thread> threads_;
};

// The processors that this process may use, and that Slurm has given it.
[[nodiscard]] int granted_processors();

}  // namespace stepwell::sweep
