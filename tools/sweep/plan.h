#pragma once

#include <string>
#include <vector>

#include "tools/sweep/messages.h"

namespace stepwell::sweep {

struct SweepRequest {
  std::string config;  // a file; with a command, the first override can stand in for it
  std::vector<std::string> overrides;
  std::vector<std::string> command;  // none for the built-in model
  std::optional<int> trials;         // drawn at random, in place of the grid
  std::optional<int> seed;
  std::optional<int> jobs;  // trials at a time on each rank
};

struct SweepPlan {
  std::string root;
  std::vector<TrialOrder> trials;
  std::optional<int> jobs;
  int threads = 1;  // the most that one trial is known to use
  Duration rank_timeout = std::chrono::seconds(60);
  bool in_array = false;  // a task of a Slurm array
};

// Reads the config once, and touches no storage. Throws kInvalid if no trial could run; a trial
// whose own values are bad carries its refusal.
[[nodiscard]] SweepPlan plan_sweep(const SweepRequest& request);

// Whether a finished built-in trial is simply run again when this key of its recipe has changed.
[[nodiscard]] bool may_change_in_trial(const std::string& key);

}  // namespace stepwell::sweep
