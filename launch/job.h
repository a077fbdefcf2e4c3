#pragma once

#include <array>

#include "launch/console.h"
#include "launch/event_filter.h"
#include "launch/job_report.h"
#include "launch/plan.h"
#include "launch/stop_request.h"
#include "launch/supervisor.h"

namespace stepwell::launch {

// One start of mpirun or srun.
class Job {
 public:
  Job(const LaunchPlan& plan, const Placement& placement, Variables exported, StopRequest& stop,
      Console& console, Child::Input input = Child::Input::kShared);

  // Passes output and stop requests on until the launcher has ended, or has had to be ended.
  // It calls `while_training` often while the ranks train.
  [[nodiscard]] Ending run(const std::function<void()>& while_training = {});

  void lose_host(const std::string& host) { report_.lose_host(host); }

  // In place of `run`. `abandon` ends the job, and returns the last of its standard error.
  [[nodiscard]] bool has_ended() { return launcher_.child().status().has_value(); }
  std::string abandon();

  [[nodiscard]] const JobReport& report() const { return report_; }

 private:
  void relay(int stream, std::string_view bytes);
  void pass_stop_on();
  [[nodiscard]] bool must_be_killed();
  void kill();

  const LaunchPlan& plan_;
  StopRequest& stop_;
  Console& console_;
  std::string token_;
  Supervisor launcher_;
  std::array<EventFilter, 2> filters_;  // of standard output and standard error
  JobReport report_;
  SteadyClock::time_point began_ = SteadyClock::now();
  std::optional<SteadyClock::time_point> catchable_since_;
  std::optional<SteadyClock::time_point> failed_since_;
  std::optional<SteadyClock::time_point> aborting_since_;
  std::optional<SteadyClock::time_point> stopping_since_;
  bool announced_stop_ = false;
  bool signalled_blindly_ = false;
  int signalled_run_ = 0;
  bool killing_ = false;
  std::optional<std::string> unheard_;  // once it is abandoned
};

}  // namespace stepwell::launch
