#include <algorithm>
#include <span>

#include "base/lines.h"
#include "base/words.h"
#include "cli/inspect/render.h"
#include "storage/run/curves/ledger.h"
#include "storage/run/ownership/heartbeat.h"
#include "tools/report/figures.h"

namespace stepwell::cli {
namespace {

constexpr auto kSavePauses = static_cast<std::size_t>(Ledger::Cause::kSavePauses);
constexpr std::size_t kHostsShown = 5;
// Of each stack of a stall that is over.
constexpr std::size_t kPastLinesShown = 6;

std::string summary(const CheckpointInfo& checkpoint) {
  return fmt::format("step {} ({})  {}", checkpoint.step, checkpoint.id,
                     format_metrics(checkpoint.metrics));
}

std::string summary(const RunStatus::Evaluator& evaluator) {
  std::string text =
      fmt::format("{}, {} to score", evaluator.name, count_of(evaluator.unscored, "checkpoint"));
  if (evaluator.unscored > 0) text += fmt::format(", {} behind", format_duration(evaluator.lag));
  if (evaluator.scored_step) text += fmt::format("; has scored step {}", *evaluator.scored_step);
  return text;
}

std::vector<TableRow> progress_rows(const RunStatus& status) {
  std::vector<TableRow> rows;
  if (status.step) {
    rows.push_back({"step:", status.steps ? fmt::format("{} of {}", *status.step, *status.steps)
                                          : std::to_string(*status.step)});
  }
  if (!status.metrics.empty()) rows.push_back({"metrics:", format_metrics(status.metrics)});
  if (const std::optional<double> speed = status.steps_per_second) {
    rows.push_back({"throughput:", *speed < 100 ? fmt::format("{:.3g} steps/s", *speed)
                                                : fmt::format("{:.0f} steps/s", *speed)});
  }
  if (status.time_left) rows.push_back({"time left:", format_duration(*status.time_left)});
  for (const auto& slow : std::span(status.slow).first(std::min(status.slow.size(), kHostsShown))) {
    rows.push_back({"slow:", report::describe(slow)});
  }
  if (status.costs && status.time) {
    const RunStatus::Costs& costs = *status.costs;
    const double saves = report::share_of(costs.causes.at(kSavePauses).time, costs.total);
    rows.push_back(
        {"time so far:",
         fmt::format("{} with {}; {} useful, {} lost to saves, {} rank-hours lost in all",
                     format_duration(costs.total), count_of(status.time->restarts, "restart"),
                     report::format_share(costs.useful_share), report::format_share(saves),
                     report::format_rank_hours(costs.rank_hours_lost))});
  }
  if (const auto& save = status.saving) {
    rows.push_back(
        {"saving:",
         fmt::format("step {}, for {}{}{}", save->step, format_duration(save->age),
                     save->waiting_for.empty() ? "" : "; waiting for ", save->waiting_for)});
  }
  return rows;
}

std::string rank_table(std::vector<RunStatus::Rank> ranks) {
  constexpr std::size_t kShown = 16;
  if (ranks.empty()) return {};
  std::string note;
  if (ranks.size() > kShown) {
    note = fmt::format("the {} slowest ranks; --json has more\n", kShown);
    sort_slowest_first(ranks);
    ranks.resize(kShown);
  }
  const auto time = [](std::optional<Duration> known) {
    return known ? format_duration(*known) : "-";
  };
  std::vector<TableRow> rows{{"RANK", "HOST", "STEP", "STEP TIME", "OWN WORK", "WAITING", "IN"}};
  for (const RunStatus::Rank& rank : ranks) {
    rows.push_back({std::to_string(rank.rank), rank.host, std::to_string(rank.step),
                    time(rank.step_time), time(rank.work_time),
                    rank.waiting ? fmt::format("{:.0f}%", 100 * *rank.waiting) : "-",
                    rank.activity});
  }
  return "\n" + note + table(rows);
}

std::string regroup_table(const RunStatus& status) {
  if (status.regroups.empty()) return {};
  std::vector<TableRow> rows{{"REGROUPED", "STEP", "RANKS", "CHANGE"}};
  for (const auto& [unix_ms, step, ranks, change] : status.regroups) {
    rows.push_back({format_time(unix_ms), std::to_string(step), std::to_string(ranks), change});
  }
  const std::int64_t earlier = status.regroup_count - std::ssize(status.regroups);
  return "\n" + table(rows) + (earlier > 0 ? fmt::format("and {} before these\n", earlier) : "");
}

std::string cost_tables(const RunStatus::Costs& costs) {
  std::vector<TableRow> rows{{"CAUSE", "TIME", "SHARE", "RANK-HOURS"}};
  for (const RunStatus::Costs::Cause& cause : costs.causes) {
    if (cause.time == Duration::zero()) continue;
    rows.push_back({std::string(report::label_of(cause)), format_duration(cause.time),
                    report::format_share(report::share_of(cause.time, costs.total)),
                    report::format_rank_hours(cause.rank_hours)});
  }
  std::string text = "\n" + table(rows);
  if (costs.hosts.empty()) return text;
  rows = {{"HOST", "COST", "RANK-HOURS", "BY"}};
  for (const auto& host : std::span(costs.hosts).first(std::min(costs.hosts.size(), kHostsShown))) {
    rows.push_back({host.name, format_duration(host.time),
                    report::format_rank_hours(host.rank_hours), report::faults_of(host)});
  }
  return text + "\n" + table(rows);
}

std::string stack_text(const std::vector<RunStatus::Stack>& stacks, std::size_t most_lines) {
  std::string text;
  for (const RunStatus::Stack& stack : stacks) {
    text += fmt::format("\n{}:\n", report::ranks_of(stack));
    const std::size_t shown = std::min(stack.lines.size(), most_lines);
    for (std::size_t i = 0; i < shown; ++i) text += "  " + one_line(stack.lines[i]) + "\n";
    if (shown < stack.lines.size()) text += "  ...\n";
  }
  return text;
}

std::string last_stall_text(const std::vector<RunStatus::Stall>& stalls) {
  if (stalls.empty()) return {};
  const RunStatus::Inspection& found = stalls.back().found;
  return fmt::format("\nthe last stall: {}{}{}\n", report::describe(stalls.back()),
                     found.diagnosis.empty() ? "" : "; ", one_line(found.diagnosis)) +
         stack_text(found.stacks, kPastLinesShown);
}

}  // namespace

std::string to_text(const RunStatus& status) {
  const std::string explanation = one_line(status.explanation) + "\n";
  std::vector<TableRow> rows{{"state:", std::string(report::name_of(status.state))}};
  if (!status.owner.empty()) rows.push_back({"owner:", status.owner});
  for (TableRow& row : progress_rows(status)) rows.push_back(std::move(row));
  if (status.next_save_step) {
    rows.push_back({"next save:", fmt::format("step {}", *status.next_save_step)});
  }
  if (status.costs) rows.push_back({"save advice:", status.costs->save_advice});
  if (status.state != RunStatus::State::kAbsent) {
    rows.push_back({"checkpoints:", std::to_string(status.checkpoints)});
  }
  if (status.latest) rows.push_back({"latest:", summary(*status.latest)});
  if (status.best) rows.push_back({"best:", summary(*status.best)});
  for (const RunStatus::Evaluator& evaluator : status.evaluators) {
    rows.push_back({"evaluator:", summary(evaluator)});
  }
  if (!status.last_error.empty()) rows.push_back({"last error:", status.last_error});
  for (const std::string& run : status.nearby_runs) rows.push_back({"run nearby:", run});
  // A screen shows only the top, so a stall's stacks come first.
  return explanation + (status.stall ? stack_text(status.stall->found.stacks, SIZE_MAX) : "") +
         "\n" + table(rows) + rank_table(status.ranks) + regroup_table(status) +
         (status.costs ? cost_tables(*status.costs) : "") + last_stall_text(status.past_stalls);
}

std::string to_text(const RunStatus::Inspection& inspection) {
  return one_line(inspection.diagnosis) + "\n" + stack_text(inspection.stacks, SIZE_MAX);
}

}  // namespace stepwell::cli
