#pragma once

#include <mutex>

#include "launch/job.h"
#include "launch/switchboard.h"

namespace stepwell::launch {

// The next job, started ahead of time and waiting at its first call to stepwell. Its output is not
// read until it is needed.
class Standby {
 public:
  Standby(LaunchPlan plan, Switchboard& switchboard, StopRequest& stop, Console& console);
  ~Standby();
  Standby(const Standby&) = delete;
  Standby& operator=(const Standby&) = delete;

  // Call it often while a job trains. Starts a standby, and replaces one that has failed.
  void keep_ready(const Placement& placement, const std::function<Variables()>& exported);

  // The job, which now goes on; null if there is none that suits.
  [[nodiscard]] std::unique_ptr<Job> release(const Placement& placement, const Variables& exported);

  void dismiss();

 private:
  void admit(const std::shared_ptr<Connection>& rank, const std::string& name);
  [[nodiscard]] bool has_failed();

  LaunchPlan plan_;
  EventLoop& loop_;
  StopRequest& stop_;
  Console& console_;
  std::unique_ptr<Job> job_;
  Placement placement_;
  std::string restart_count_;
  int started_ = 0;
  int failures_ = 0;  // beside this job
  std::optional<SteadyClock::time_point> due_;

  std::mutex mutex_;  // for all below
  std::string awaited_;
  std::vector<std::shared_ptr<Connection>> waiting_;
  bool lost_a_rank_ = false;
  std::string released_;
  std::string released_variables_;
};

}  // namespace stepwell::launch
