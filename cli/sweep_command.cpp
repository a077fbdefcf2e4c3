#include <fmt/ranges.h>

#include "base/error.h"
#include "base/lines.h"
#include "base/words.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "tools/sweep/roles.h"
#include "tools/sweep/space.h"

namespace stepwell::cli {
namespace {

constexpr int kMaxJobs = 4096;

sweep::SweepPlan planned(const Arguments& arguments) {
  return sweep::plan_sweep({.config = arguments.text("CONFIG"),
                            .overrides = arguments.all("key=value"),
                            .command = arguments.command,
                            .trials = arguments.integer("--trials", 1, sweep::kMaxTrials),
                            .seed = arguments.integer("--seed", 0, INT32_MAX),
                            .jobs = arguments.integer("--jobs", 1, kMaxJobs)});
}

int list_planned_trials(const Arguments& arguments) {
  if (arguments.has("--json")) throw invalid("give --json or --dry-run, not both");
  for (const sweep::TrialOrder& trial : planned(arguments).trials) {
    const std::string detail =
        trial.built_in ? trial.refusal : fmt::to_string(fmt::join(trial.words, " "));
    print_result(one_line(trial.name + (detail.empty() ? "" : "  " + detail)) + "\n");
  }
  return 0;
}

void print_tally(const sweep::SweepTally& tally, bool json) {
  if (json) {
    return print_result(fmt::format(
        R"({{"trials":{},"completed":{},"skipped":{},"failed":{},"unfinished":{},"elsewhere":{}}})"
        "\n",
        tally.trials, tally.completed, tally.skipped, tally.failed, tally.unfinished(),
        tally.elsewhere));
  }
  std::string line =
      fmt::format("{}: {} completed", count_of(tally.trials, "trial"), tally.completed);
  for (const auto& [count, words] :
       {std::pair(tally.skipped, "complete already"), std::pair(tally.failed, "failed"),
        std::pair(tally.unfinished(), "unfinished"),
        std::pair(tally.elsewhere, "left to other tasks")}) {
    if (count > 0) line += fmt::format(", {} {}", count, words);
  }
  const bool again = tally.failed + tally.unfinished() > 0;
  print_result(line + (again ? "; run it again to resume those\n" : "\n"));
}

int run_sweep(const Arguments& arguments) {
  if (arguments.has("--dry-run")) return list_planned_trials(arguments);
  return sweep::run([&] { return planned(arguments); },
                    [&](const auto& tally) { print_tally(tally, arguments.has("--json")); });
}

}  // namespace

Command sweep_command() {
  return {
      .name = "sweep",
      .summary = "Run many trials, each as its own run under one root",
      .description =
          "The config's `sweep` lists the values to try, and its `run` is the root. Trials go to\n"
          "local cores, or to the ranks of mpirun or srun. Run it again to skip finished trials\n"
          "and resume the rest; sweeps on one root, such as a Slurm array's, share the work.\n"
          "CMD gets STEPWELL_RUN, and each parameter in place of {key} or else as key=value.\n"
          "Exits with 1 if a trial failed, and with 75 if it was stopped first.",
      .parameters =
          {{Kind::kPositional, "CONFIG", "A YAML file; with CMD, run=ROOT can stand in for it"},
           {Kind::kPositionals, "key=value", "Overrides a key, such as 'sweep.seed=[1, 2]'"},
           {Kind::kOption, "--trials", "Draw this many at random, not the whole grid", "N"},
           {Kind::kOption, "--seed", "Of those draws; 0 by default", "N"},
           {Kind::kOption, "--jobs", "Trials at a time; by default one a core, or one a rank", "N"},
           {Kind::kFlag, "--dry-run", "Only list the trials"},
           json_parameter()},
      .examples = {"stepwell sweep config.yaml 'sweep.optimizer.lr=[0.001, 0.003]'",
                   "mpirun -n 100 stepwell sweep config.yaml 'sweep.seed={range: [1, 100]}'",
                   "stepwell sweep run=b 'sweep.lr={uniform: [0.01, 0.1]}' --trials 20 "
                   "-- python train.py --lr {lr}"},
      .run = run_sweep,
      .takes_command = true};
}

}  // namespace stepwell::cli
