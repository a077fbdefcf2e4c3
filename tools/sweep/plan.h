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

// A folder's name such as "optimizer.lr=0.001,seed=2". Where that would be long, or would need
// quoting or letter case to tell trials apart, it is simplified and ends in a hash of the values.
[[nodiscard]] std::string trial_name(const Settings& params);

// The words of `-- CMD` for one trial. `{key}` stands for a parameter or for one of `others`,
// unless a `$` comes before it; parameters that no word names are added as key=value. Throws
// kInvalid rather than put shell syntax into a word that looks like a script.
[[nodiscard]] std::vector<std::string> command_words(const std::vector<std::string>& pattern,
                                                     const Settings& params,
                                                     const Settings& others);

}  // namespace stepwell::sweep
