#include "tools/sweep/trial_process.h"

#include <algorithm>
#include <array>

#include "base/machine.h"
#include "base/words.h"
#include "tools/sweep/space.h"
#include "transport/meeting/launcher.h"

namespace stepwell::sweep {
namespace {

constexpr std::size_t kKeptOutputBytes = 1 << 20;
constexpr std::size_t kKeptErrorBytes = 4096;
constexpr std::size_t kLongestLastWords = 600;
constexpr Duration kTimeToSave = std::chrono::minutes(5);

// With these, a trial would take itself for a rank of the sweep's own job.
constexpr auto kRankPrefixes = std::to_array<std::string_view>(
    {"OMPI_COMM_WORLD_", "OMPI_UNIVERSE_SIZE=", "OMPI_MCA_ess", "OMPI_MCA_orte_",
     "OMPI_MCA_pmix=", "PMIX_", "PMI_", "STEPWELL_LAUNCH_TOKEN=", "STEPWELL_EXPECT_RUN="});
constexpr auto kTaskPrefixes = std::to_array<std::string_view>(
    {"SLURM_STEP_NUM_TASKS=", "SLURM_NTASKS",
     "SLURM_NPROCS=", "SLURM_PROCID=", "SLURM_LOCALID=", "RANK=", "WORLD_SIZE=", "LOCAL_RANK=",
     "LOCAL_WORLD_SIZE=", "JOB_COMPLETION_INDEX=", "TORCHELASTIC_", "STEPWELL_LOCAL_RANKS="});

std::set<std::string> variables_of_the_job() {
  const bool launched = environment_variable("SLURM_STEP_NUM_TASKS").has_value() ||
                        find_launcher(environment_variable).has_value();
  std::set<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const auto begins = [&](std::string_view prefix) { return text.starts_with(prefix); };
    if (std::ranges::any_of(kRankPrefixes, begins) ||
        (launched && std::ranges::any_of(kTaskPrefixes, begins))) {
      names.emplace(text.substr(0, text.find('=')));
    }
  }
  return names;
}

void append_bounded(std::string& kept, std::string_view more, std::size_t limit) {
  kept += more;
  if (kept.size() > 2 * limit) kept.erase(0, kept.size() - limit);
}

}  // namespace

Invocation trial_invocation(const TrialOrder& order, const std::string& run, bool run_exists,
                            const SlotPlace& slot) {
  Invocation invocation{order.words,
                        {{"STEPWELL_RUN", run},
                         {"STEPWELL_PARAMS", params_to_json(order.params)},
                         {"STEPWELL_SLOT", std::to_string(slot.number)}},
                        variables_of_the_job()};
  if (order.built_in) {
    invocation.words.insert(invocation.words.begin(), slot.program);
  } else if (!environment_variable("OMP_NUM_THREADS")) {
    invocation.environment["OMP_NUM_THREADS"] = std::to_string(slot.threads);
  }
  // A requeued job refuses to begin a run, but a requeued sweep has trials that it never reached.
  if (!run_exists) invocation.without.insert("SLURM_RESTART_COUNT");
  return invocation;
}

TrialProcess::TrialProcess(const Invocation& invocation, std::string earlier_output)
    : command_(invocation, std::bind_front(&TrialProcess::keep, this), {}),
      output_(std::move(earlier_output)) {}

void TrialProcess::keep(int stream, std::string_view text) {
  stream == STDOUT_FILENO ? score_.feed(text) : append_bounded(errors_, text, kKeptErrorBytes);
  append_bounded(output_, text, kKeptOutputBytes);
  printed_ += text.size();
}

bool TrialProcess::advance(StopLevel stop) {
  if (stop != StopLevel::kNone) {
    command_.stop(SIGTERM, stop == StopLevel::kKill ? Duration(0) : kTimeToSave,
                  launch::Supervisor::Reach::kCommandFirst);
  }
  return command_.advance();
}

std::string_view TrialProcess::output() const {
  return std::string_view(output_).substr(output_.size() -
                                          std::min(output_.size(), kKeptOutputBytes));
}

std::string TrialProcess::last_words() const {
  const std::string_view text = trimmed(errors_);
  return printable(
      trimmed(text.substr(text.find_last_of("\r\n") + 1)).substr(0, kLongestLastWords));
}

}  // namespace stepwell::sweep
