#pragma once

#include "base/env.h"
#include "coordinator/messages.h"
#include "worker/inspection/training_thread.h"
#include "worker/revocable.h"
#include "worker/task_thread.h"

namespace stepwell {

// A sample finds the caches cold, so its cost hardly depends on what it does. This is no round
// number, so that it does not keep time with the steps.
inline constexpr Duration kSampleInterval = std::chrono::milliseconds(97);

// Tells the master where this rank's training thread is, and how long it waits in the program's own
// collectives. It has a thread of its own, since a library that it asks may hang too.
class Inspector {
 public:
  Inspector(Env env, Revocable<ToMaster> send);

  // The calling thread is the one that trains.
  void follow_this_thread();

  void inspect(const to_rank::Inspect& question);

  // Both are for any thread. The first samples the training thread from then on.
  void measure_waiting();
  void add_waiting_to(Pace& pace) const;

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
  pthread_t followed_{};
  TaskThread thread_;
};

// A stack in a phrase, such as "`read_a_batch`, data.py:41".
[[nodiscard]] std::string place_of(const std::vector<StackFrame>& stack);

}  // namespace stepwell
