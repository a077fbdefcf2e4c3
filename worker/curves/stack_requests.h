#pragma once

#include <atomic>

#include "storage/run/log/entry.h"
#include "storage/run/ownership/heartbeat.h"
#include "worker/task_thread.h"

namespace stepwell {

// The owner's side of `stepwell status --stacks`. It only reads the run, on a thread of its own,
// and answers in the heartbeat.
class StackRequests {
 public:
  StackRequests(std::shared_ptr<Store> store, const entry::Claim& claim);

  // Whether somebody has asked since the last call.
  [[nodiscard]] bool take() { return asked_->exchange(false); }

  void answer(RunStatus::Inspection inspection, Instant now);
  void describe(Instant now, Heartbeat& heartbeat);

 private:
  std::shared_ptr<std::atomic<bool>> asked_ = std::make_shared<std::atomic<bool>>(false);
  std::int64_t answers_ = 0;
  std::optional<RunStatus::Inspection> answer_;
  Instant answered_at_;
  TaskThread thread_;
};

}  // namespace stepwell
