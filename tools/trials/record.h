#pragma once

#include <stepwell/trials.h>

#include <optional>
#include <string>

#include "storage/run/log/entry.h"
#include "storage/stores/store.h"

// What sweeps write into a trial's folder. Records are numbered and made only if absent, like log
// entries, so of two sweeps that want a trial one gets it. The newest record says everything.
namespace stepwell {

inline constexpr std::string_view kTrialCounterKey = "trial/counter.json";
inline constexpr std::string_view kTrialOutputKey = "trial/output.txt";

struct TrialRecord {
  std::int64_t number = 0;
  Trial::State state = Trial::State::kRunning;  // kDamaged if the record itself cannot be read
  std::string message;
  Settings params;
  Settings recipe;    // what else decides the result
  Metrics metrics;    // from the command's last line
  std::string sweep;  // the same for all ranks of a sweep, and all tasks of a Slurm array
  entry::Process process;
  Duration timeout{0};  // for how long the counter of a running trial may stand still
};

[[nodiscard]] std::string_view state_name(Trial::State state);

// The newest, or nothing if no sweep has begun this trial.
[[nodiscard]] std::optional<TrialRecord> read_trial_record(Store& trial);

// False if someone else has taken `record.number`.
[[nodiscard]] bool add_trial_record(Store& trial, const Env& env, const TrialRecord& record);

[[nodiscard]] bool has_trial_record(Store& trial, std::int64_t number);

}  // namespace stepwell
