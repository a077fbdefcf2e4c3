#include "cli/commands.h"

#include <fmt/format.h>
#include <stepwell/reader.h>
#include <stepwell/run.h>
#include <stepwell/text.h>

#include "base/lines.h"
#include "cli/clean_up_signals.h"
#include "cli/inspect/render.h"
#include "cli/inspect/status_screen.h"
#include "cli/output.h"
#include "storage/run/reading/stacks.h"

namespace stepwell::cli {
namespace {

template <typename... Result>
void print(const Arguments& arguments, const Result&... result) {
  print_result(arguments.has("--json") ? to_json(result...) : to_text(result...));
}

int ls(const Arguments& arguments) {
  RunReader reader(arguments.text("RUN"));
  const std::vector<CheckpointInfo> checkpoints = reader.list(arguments.has("--all"));
  if (checkpoints.empty() && !arguments.has("--json")) {
    print_result(one_line(reader.status().explanation) + "\n");
  } else {
    print(arguments, checkpoints);
  }
  return 0;
}

int status(const Arguments& arguments) {
  const std::optional<Duration> interval = arguments.duration("--interval");
  if (interval && (!arguments.has("--watch") || *interval <= Duration::zero())) {
    throw Error(ErrorCode::kInvalid, "--interval needs --watch, and a time above zero");
  }
  if (arguments.has("--stacks")) {
    if (arguments.has("--watch")) {
      throw Error(ErrorCode::kInvalid, "--stacks asks once, so it does not go with --watch");
    }
    print(arguments, ask_for_stacks(arguments.text("RUN")));
    return 0;
  }
  RunReader reader(arguments.text("RUN"));
  if (arguments.has("--watch")) {
    return watch_status(reader, interval.value_or(std::chrono::seconds(1)),
                        arguments.has("--json"));
  }
  const RunStatus found = reader.status();
  print(arguments, found);
  if (found.state == RunStatus::State::kAbsent) return exit_status(ErrorCode::kNotFound);
  return found.state == RunStatus::State::kDamaged ? exit_status(ErrorCode::kDamaged) : 0;
}

int verify(const Arguments& arguments) {
  const Verification found = RunReader(arguments.text("RUN")).verify(arguments.text("--step"));
  print(arguments, found);
  return found.problems.empty() ? 0 : exit_status(ErrorCode::kDamaged);
}

int export_model(const Arguments& arguments) {
  const std::string folder = arguments.text("DIR");
  if (folder.empty() || folder.find("://") != std::string::npos) {
    throw Error(ErrorCode::kInvalid, fmt::format("DIR must be a local folder, not '{}'", folder));
  }
  std::optional<std::uint64_t> max_shard_size;
  if (arguments.has("--max-shard-size")) {
    max_shard_size = parse_bytes(arguments.text("--max-shard-size"));
  }
  const StopSignals signals(signals_to_clean_up_after());
  CheckpointInfo info;
  try {
    RunReader reader(arguments.text("RUN"),
                     {.interrupted = [&] { return signals.received() != 0; }});
    const Checkpoint checkpoint = reader.open(arguments.text("--step", "latest"));
    checkpoint.export_to(folder, arguments.has("--overwrite"), max_shard_size);
    info = checkpoint.info();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInterrupted) throw;
    return 128 + signals.received();
  }
  print_result(
      arguments.has("--json")
          ? export_to_json(info, std::filesystem::absolute(folder).lexically_normal())
          : fmt::format("exported step {} ({}) to {}\n", info.step, info.id, one_line(folder)));
  return 0;
}

int gc(const Arguments& arguments) {
  const CollectOptions options{.dry_run = arguments.has("--dry-run"),
                               .passed_over = arguments.has("--passed-over"),
                               .forget_evaluators = arguments.all("--forget")};
  print(arguments, RunReader(arguments.text("RUN")).collect(options), options.dry_run);
  return 0;
}

}  // namespace

Command ls_command() {
  return {
      .name = "ls",
      .summary = "List a run's checkpoints, oldest first",
      .description = "If there is none yet, it says why. Exits with 3 if there is no run.",
      .parameters = {run_parameter(),
                     {Kind::kFlag, "--all", "Also list those that a resume passed over"},
                     json_parameter()},
      .examples = {"stepwell ls runs/a", "stepwell ls s3://bucket/a --json | jq -r '.[-1].path'"},
      .run = ls};
}

Command status_command() {
  return {.name = "status",
          .summary = "Explain what a run is doing",
          .description = "Exits with 3 if there is no run, and with 4 if its log is damaged.",
          .parameters = {run_parameter(),
                         {Kind::kFlag, "--watch", "Keep it up to date until the run is complete"},
                         {Kind::kOption, "--interval", "The time between updates; 1 s by default",
                          "TIME"},
                         {Kind::kFlag, "--stacks", "Ask the live job where each of its ranks is"},
                         json_parameter()},
          .examples = {"stepwell status runs/a --watch",
                       "stepwell status runs/a --json | jq -r .state"},
          .run = status};
}

Command verify_command() {
  return {.name = "verify",
          .summary = "Check every byte of a run against its hashes",
          .description = "Names each damaged file, and exits with 4 if there is one.",
          .parameters = {run_parameter(),
                         {Kind::kOption, "--step", "Only this one: latest, best, a step or an id",
                          "WHICH"},
                         json_parameter()},
          .examples = {"stepwell verify runs/a", "stepwell verify gs://bucket/a --step latest"},
          .run = verify};
}

Command export_command() {
  return {.name = "export",
          .summary = "Write a checkpoint's model as safetensors",
          .description = "Side files such as config.json come too; optimizer state does not.",
          .parameters = {run_parameter(),
                         {Kind::kPositional, "DIR", "The local folder to write to"},
                         {Kind::kOption, "--step", "latest (the default), best, a step or an id",
                          "WHICH"},
                         {Kind::kOption, "--max-shard-size",
                          "Split it into files of up to this size, with an index", "SIZE"},
                         {Kind::kFlag, "--overwrite", "Replace files that DIR already has"},
                         json_parameter()},
          .examples = {"stepwell export runs/a model --step best",
                       "stepwell export runs/a model --max-shard-size 5GB"},
          .run = export_model};
}

Command gc_command() {
  return {.name = "gc",
          .summary = "Apply a run's retention rule now, and remove what failed saves left",
          .description = "Safe while the run trains. Pinned checkpoints and other files stay.",
          .parameters = {run_parameter(),
                         {Kind::kFlag, "--dry-run", "Only say what would go"},
                         {Kind::kFlag, "--passed-over", "Also remove those a resume passed over"},
                         {Kind::kOptions, "--forget",
                          "Stop keeping checkpoints for this evaluator; may be repeated", "NAME"},
                         json_parameter()},
          .examples = {"stepwell gc runs/a --dry-run", "stepwell gc runs/a --forget old-evaluator"},
          .run = gc};
}

}  // namespace stepwell::cli
