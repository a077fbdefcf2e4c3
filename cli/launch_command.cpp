#include <stepwell/run.h>

#include <map>

#include "base/error.h"
#include "cli/commands.h"
#include "launch/plan.h"

namespace stepwell::cli {
namespace {

// mpirun's names for the ranks and the hosts are read as ours: restarts must know them.
void adopt_aliases(Arguments& arguments) {
  const std::map<std::string_view, std::string> aliases{{"-np", "-n"},
                                                        {"--np", "-n"},
                                                        {"--ntasks", "-n"},
                                                        {"-H", "--hosts"},
                                                        {"-host", "--hosts"},
                                                        {"--host", "--hosts"},
                                                        {"-hostfile", "--hostfile"},
                                                        {"-machinefile", "--hostfile"},
                                                        {"--machinefile", "--hostfile"}};
  const std::vector<std::string> words = std::exchange(arguments.unknown, {});
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::string_view name = std::string_view(words[i]).substr(0, words[i].find('='));
    const auto alias = aliases.find(name);
    if (alias == aliases.end()) {
      arguments.unknown.push_back(words[i]);
    } else if (name.size() < words[i].size()) {
      arguments.given[alias->second] = {words[i].substr(name.size() + 1)};
    } else {
      if (++i == words.size()) throw invalid("{} needs a value", name);
      arguments.given[alias->second] = {words[i]};
    }
  }
}

std::vector<launch::Host> given_hosts(const Arguments& arguments) {
  if (arguments.has("--hostfile") && arguments.has("--hosts")) {
    throw invalid("give --hostfile or --hosts, not both");
  }
  if (arguments.has("--hostfile")) return launch::read_hostfile(arguments.text("--hostfile"));
  if (arguments.has("--hosts")) return launch::parse_hosts(arguments.text("--hosts"), "--hosts");
  return {};
}

Duration positive_time(const Arguments& arguments, const std::string& name, Duration fallback) {
  const Duration time = arguments.duration(name).value_or(fallback);
  if (time <= Duration(0)) throw invalid("{} must be more than zero", name);
  return time;
}

int launch_job(Arguments arguments) {
  if (arguments.command.empty()) {
    throw invalid("put the command after `--`, as in: stepwell launch -n 2 -- python train.py");
  }
  adopt_aliases(arguments);
  if (!arguments.unknown.empty() && !arguments.unknown[0].starts_with('-')) {
    throw invalid("unexpected argument '{}' before `--`", arguments.unknown[0]);
  }
  launch::LaunchPlan plan = launch::make_plan(
      {.command = arguments.command,
       .options = arguments.unknown,
       .launcher =
           arguments.has("--launcher") ? std::optional(arguments.text("--launcher")) : std::nullopt,
       .hosts = given_hosts(arguments),
       .ranks = arguments.integer("-n", 1, launch::kMaxRanks),
       .may_shrink = arguments.has("--min-ranks")});
  if (arguments.has("--signal")) plan.stop_signal = parse_signal(arguments.text("--signal"));
  plan.stop_timeout = positive_time(arguments, "--stop-timeout", plan.stop_timeout);
  plan.host_timeout = positive_time(arguments, "--host-timeout", plan.host_timeout);
  const int ranks = plan.restarts.ranks;
  plan.restarts.min_ranks = arguments.integer("--min-ranks", 1, ranks).value_or(ranks);
  plan.restarts.max_restarts = arguments.integer("--max-restarts", 0, 1'000'000);
  if (arguments.has("--elastic")) launch::make_elastic(plan);
  plan.standby = arguments.has("--standby");
  return launch::run(std::move(plan));
}

}  // namespace

Command launch_command() {
  return {
      .name = "launch",
      .summary = "Start a job's ranks, and restart them when it fails",
      .description =
          "It uses srun inside a Slurm allocation, or else mpirun, and passes on the options\n"
          "that it does not know. On one host it needs neither.\n"
          "It does not retry exit statuses 2 to 5, and gives up when 3 restarts in a row bring no\n"
          "new checkpoint. TERM, USR1 or Ctrl-C makes all ranks save and exit with 75; a second\n"
          "Ctrl-C kills them.",
      .parameters =
          {{Kind::kOption, "-n", "Ranks (default: the slots of the hosts or the allocation)", "N"},
           {Kind::kOption, "--hostfile", "A host a line: node07, node07:4 or node07 slots=4",
            "FILE"},
           {Kind::kOption, "--hosts", "The same, separated by commas", "LIST"},
           {Kind::kOption, "--min-ranks", "The fewest ranks (default: N, or 1 if elastic)", "M"},
           {Kind::kFlag, "--elastic", "The job is elastic: spares a first start that finds so"},
           {Kind::kFlag, "--standby",
            "Keep the next job started, so that a restart skips its imports"},
           {Kind::kOption, "--max-restarts", "The most restarts in all (default: no limit)", "K"},
           {Kind::kOption, "--signal", "Another signal that means save and stop", "NAME"},
           {Kind::kOption, "--stop-timeout", "For the ranks to stop (default: 30 min)", "TIME"},
           {Kind::kOption, "--host-timeout", "For a host to answer (default: 30 s)", "TIME"},
           {Kind::kOption, "--launcher", "mpirun, srun, or local for neither", "NAME"}},
      .examples = {"stepwell launch -n 4 -- stepwell train config.yaml",
                   "stepwell launch -n 16 --hostfile hosts --min-ranks 8 -x PATH -- ./train"},
      .run = launch_job,
      .takes_command = true,
      .passes_unknown = true};
}

}  // namespace stepwell::cli
