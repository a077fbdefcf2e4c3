#pragma once

#include <csignal>
#include <map>

#include "launch/launcher.h"
#include "launch/restart_policy.h"
#include "launch/stop_request.h"

namespace stepwell::launch {

struct LaunchRequest {
  std::vector<std::string> command;
  std::vector<std::string> options;  // for mpirun or srun
  std::optional<std::string> launcher;
  std::vector<Host> hosts;
  std::optional<int> ranks;
  bool may_shrink = false;
};

// A request, with the blanks filled in from Slurm and the machine.
struct LaunchPlan {
  Launcher launcher;
  RestartPolicy::Options restarts;
  bool hosts_are_slurms = false;
  bool min_ranks_given = false;
  bool elastic = false;
  bool standby = false;
  int stop_signal = SIGUSR1;  // asks `launch` to stop, besides USR1, TERM and INT
  Duration stop_timeout = std::chrono::minutes(30);
  Duration host_timeout = std::chrono::seconds(30);

  // What the ranks are sent: launchers pass on only USR1 and USR2 unharmed, and MPICH's only USR1.
  [[nodiscard]] int rank_signal() const {
    return stop_signal == SIGUSR2 && launcher.kind != Launcher::Kind::kHydra ? SIGUSR2 : SIGUSR1;
  }
};

// Throws kInvalid.
[[nodiscard]] LaunchPlan make_plan(LaunchRequest request);

// Changes the plan to one agent on each host. Throws kInvalid if the hosts cannot be told.
void make_elastic(LaunchPlan& plan);

// Starts the job, and starts it again for as long as the plan allows. Returns the exit status.
[[nodiscard]] int run(LaunchPlan plan);

// When Slurm will end this job, as a Unix time. Empty if it has no limit; throws if Slurm fails.
[[nodiscard]] std::string ask_slurm_for_end_time();

// Tries the hosts one by one, since mpirun can hang on one that is down, and often does not say
// which. Returns why, for each that cannot be used. Gives up early on a stop request.
[[nodiscard]] std::map<std::string, std::string> find_unreachable(
    const LaunchPlan& plan, const std::vector<std::string>& hosts, StopRequest& stop);

}  // namespace stepwell::launch
