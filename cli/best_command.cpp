#include <fmt/ranges.h>
#include <stepwell/trials.h>

#include <algorithm>
#include <span>

#include "base/error.h"
#include "base/json.h"
#include "base/lines.h"
#include "base/logger.h"
#include "base/text.h"
#include "base/words.h"
#include "cli/commands.h"
#include "cli/inspect/render.h"
#include "cli/output.h"
#include "tools/sweep/space.h"
#include "tools/trials/record.h"

namespace stepwell::cli {
namespace {

// A command that keeps no run may have left its model in the trial's folder.
const std::string& path_of(const Trial& trial) {
  return trial.checkpoint ? trial.checkpoint->path : trial.run;
}

std::string trial_to_json(const Trial& trial) {
  const std::optional<CheckpointInfo>& checkpoint = trial.checkpoint;
  return fmt::format(
      R"({{"run":{},"id":{},"step":{},"path":{},"metrics":{},"params":{}}})",
      ascii_json(Json(trial.run)), checkpoint ? ascii_json(Json(checkpoint->id)) : "null",
      checkpoint ? std::to_string(checkpoint->step) : "null", ascii_json(Json(path_of(trial))),
      ascii_json(Json(trial.metrics)), sweep::params_to_json(trial.params));
}

// What the name does not say already.
std::string remarks_on(const Trial& trial) {
  std::vector<std::string> parts;
  for (const auto& [key, value] : trial.params) {
    const std::string part = fmt::format("{}={}", key, value);
    if ((',' + trial.name + ',').find(',' + part + ',') == std::string::npos) parts.push_back(part);
  }
  if (!trial.message.empty()) parts.push_back(trial.message);
  std::string text = fmt::format("{:.200}", fmt::to_string(fmt::join(parts, "  ")));
  std::ranges::replace(text, '\n', ' ');
  return text;
}

std::string trials_to_text(std::span<const Trial> trials, const Best& rule) {
  const char* mode = rule.mode == Best::Mode::kMax ? "max" : "min";
  std::vector<std::vector<std::string>> rows{
      {"#", fmt::format("{} ({})", rule.metric, mode), "step", "state", "trial", ""}};
  for (const Trial& trial : trials) {
    rows.push_back({trial.score ? std::to_string(rows.size()) : "-",
                    trial.score ? fmt::format("{:.6g}", *trial.score) : "-",
                    trial.checkpoint ? std::to_string(trial.checkpoint->step) : "-",
                    std::string(state_name(trial.state)), trial.name, remarks_on(trial)});
  }
  return table(rows) + one_line("best: " + path_of(trials.front())) + "\n";
}

RankOptions rank_options(const Arguments& arguments) {
  RankOptions options{.metric = arguments.text("--metric"),
                      .evaluator = arguments.text("--evaluator")};
  if (arguments.has("--mode")) {
    const std::string mode = to_lower(arguments.text("--mode"));
    if (mode != "max" && mode != "min") {
      throw invalid("--mode must be max or min, not '{}'", mode);
    }
    options.mode = mode == "max" ? Best::Mode::kMax : Best::Mode::kMin;
  }
  options.hold = arguments.duration("--hold").value_or(options.hold);
  return options;
}

int best(const Arguments& arguments) {
  const bool json = arguments.has("--json");
  const bool paths = arguments.has("--path");
  if (json && paths) throw invalid("give --json or --path, not both");
  const std::optional<int> top = arguments.integer("--top", 1, 1'000'000);
  const Ranking ranking =
      best_trials(arguments.text("ROOT"), top.value_or(1), rank_options(arguments));
  const std::span<const Trial> all = ranking.trials;
  const auto scored =
      std::ranges::count_if(all, [](const Trial& trial) { return trial.score.has_value(); });
  const std::span<const Trial> chosen = all.first(std::min<std::size_t>(scored, top.value_or(1)));

  const auto damaged = std::ranges::count(all, Trial::State::kDamaged, &Trial::state);
  if (damaged > 0) {
    Logger().warn("{} could not be read in full: {}", count_of(damaged, "run"),
                  std::ranges::find(all, Trial::State::kDamaged, &Trial::state)->message);
  }
  if (!json && !paths) {
    print_result(trials_to_text(top ? chosen : all, *ranking.rule));
    return 0;
  }
  std::vector<std::string> items;
  for (const Trial& trial : chosen)
    items.push_back(json ? trial_to_json(trial) : one_line(path_of(trial)));
  print_result(json && top ? fmt::format("[{}]\n", fmt::join(items, ","))
                           : fmt::format("{}\n", fmt::join(items, "\n")));
  return 0;
}

}  // namespace

Command best_command() {
  return {
      .name = "best",
      .summary = "Rank the runs under a root, and name the best checkpoint",
      .description =
          "Works on a sweep's root or any folder of runs, also while they train. Every byte of "
          "the\n"
          "best checkpoint is checked first, and a damaged one gives way to the next. Exits with "
          "3\n"
          "if no run has a score.",
      .parameters =
          {{Kind::kPositional, "ROOT", "The folder, or prefix in a bucket, that holds the runs"},
           {Kind::kOption, "--top", "Only the best K, all checked; --json is then an array", "K"},
           {Kind::kOption, "--metric", "Rank by this, not by the runs' keep.best", "NAME"},
           {Kind::kOption, "--mode", "max or min; by default as the metric suggests", "MODE"},
           {Kind::kOption, "--evaluator", "Count only this evaluator's scores", "NAME"},
           {Kind::kOption, "--hold", "Keep it from a running job's retention; 5 min by default",
            "TIME"},
           {Kind::kFlag, "--path", "Print only the checkpoint's path"},
           json_parameter()},
      .examples = {"stepwell best runs/sweep --top 5", "stepwell best runs --metric loss --path",
                   "stepwell best s3://bucket/sweep --json | jq .params"},
      .run = best};
}

}  // namespace stepwell::cli
