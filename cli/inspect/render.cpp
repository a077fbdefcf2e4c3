#include "cli/inspect/render.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/env.h"
#include "base/json.h"
#include "base/lines.h"
#include "base/words.h"
#include "tools/report/figures.h"

namespace stepwell::cli {
namespace {

using Json = nlohmann::ordered_json;
using Row = std::vector<std::string>;

std::string line_of(const Json& json) { return ascii_json(json) + "\n"; }

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

template <typename Value>
Json value_or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

Json seconds_or_null(const std::optional<Duration>& duration) {
  return duration ? Json(to_seconds(*duration)) : Json();
}

Json json_of(const CheckpointInfo& checkpoint) {
  Json json{{"id", checkpoint.id},          {"step", checkpoint.step},
            {"path", checkpoint.path},      {"bytes", checkpoint.bytes},
            {"ranks", checkpoint.ranks},    {"writer", checkpoint.writer},
            {"metrics", checkpoint.metrics}};
  if (!checkpoint.passed_over.empty()) json["passed_over"] = checkpoint.passed_over;
  return json;
}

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

std::vector<Row> progress_rows(const RunStatus& status) {
  std::vector<Row> rows;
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
  if (const auto& time = status.time) {
    rows.push_back(
        {"time so far:",
         fmt::format("{}; {:.1f}% lost to saves, {:.1f}% to {}", format_duration(time->total),
                     100 * report::share_of(time->lost_to_saves, *time),
                     100 * report::share_of(time->lost_to_restarts, *time),
                     count_of(time->restarts, "restart"))});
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
    std::ranges::stable_sort(ranks, std::greater(), [](const RunStatus::Rank& rank) {
      return rank.work_time ? rank.work_time : rank.step_time;
    });
    ranks.resize(kShown);
  }
  const auto time = [](std::optional<Duration> known) {
    return known ? format_duration(*known) : "-";
  };
  std::vector<Row> rows{{"RANK", "HOST", "STEP", "STEP TIME", "OWN WORK", "IN"}};
  for (const RunStatus::Rank& rank : ranks) {
    rows.push_back({std::to_string(rank.rank), rank.host, std::to_string(rank.step),
                    time(rank.step_time), time(rank.work_time), rank.activity});
  }
  return "\n" + note + table(rows);
}

Json json_of(const RunStatus::Time& time) {
  return {{"seconds", to_seconds(time.total)},
          {"restarts", time.restarts},
          {"lost_to_saves", report::share_of(time.lost_to_saves, time)},
          {"lost_to_restarts", report::share_of(time.lost_to_restarts, time)}};
}

Json json_of(const RunStatus::Save& save) {
  return {{"step", save.step},
          {"seconds", to_seconds(save.age)},
          {"waiting_for", text_or_null(save.waiting_for)}};
}

Json json_of(const RunStatus::Rank& rank) {
  return {{"rank", rank.rank},
          {"host", rank.host},
          {"step", rank.step},
          {"step_seconds", seconds_or_null(rank.step_time)},
          {"work_seconds", seconds_or_null(rank.work_time)},
          {"activity", text_or_null(rank.activity)}};
}

}  // namespace

std::string table(const std::vector<Row>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) line += fmt::format("{:<{}}  ", row[i], widths[i]);
    text += one_line(trimmed(line)) + "\n";
  }
  return text;
}

std::string to_text(const std::vector<CheckpointInfo>& checkpoints) {
  std::vector<Row> rows{{"STEP", "ID", "PUBLISHED", "SIZE", "RANKS", "METRICS"}};
  for (const CheckpointInfo& checkpoint : checkpoints) {
    std::string notes = format_metrics(checkpoint.metrics);
    if (checkpoint.best) notes += " (best)";
    if (!checkpoint.passed_over.empty()) notes += " (passed over: " + checkpoint.passed_over + ")";
    rows.push_back({std::to_string(checkpoint.step), checkpoint.id,
                    format_time(checkpoint.published_unix_ms), format_bytes(checkpoint.bytes),
                    std::to_string(checkpoint.ranks), std::string(trimmed(notes))});
  }
  return table(rows);
}

std::string to_json(const std::vector<CheckpointInfo>& checkpoints) {
  Json json = Json::array();
  for (const CheckpointInfo& checkpoint : checkpoints) json.push_back(json_of(checkpoint));
  return line_of(json);
}

std::string to_json(const CheckpointInfo& checkpoint) { return line_of(json_of(checkpoint)); }

std::string to_json(const CheckpointInfo& checkpoint, const Metrics& score) {
  Json json = json_of(checkpoint);
  json["score"] = score;
  return line_of(json);
}

std::string export_to_json(const CheckpointInfo& checkpoint, const std::string& folder) {
  return line_of({{"id", checkpoint.id}, {"step", checkpoint.step}, {"path", folder}});
}

std::string to_text(const RunStatus& status) {
  const std::string explanation = one_line(status.explanation) + "\n";
  std::vector<Row> rows{{"state:", std::string(report::name_of(status.state))}};
  if (!status.owner.empty()) rows.push_back({"owner:", status.owner});
  for (Row& row : progress_rows(status)) rows.push_back(std::move(row));
  if (status.next_save_step) {
    rows.push_back({"next save:", fmt::format("step {}", *status.next_save_step)});
  }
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
  return explanation + "\n" + table(rows) + rank_table(status.ranks);
}

std::string to_json(const RunStatus& status) {
  Json evaluators = Json::array();
  for (const RunStatus::Evaluator& evaluator : status.evaluators) {
    evaluators.push_back({{"name", evaluator.name},
                          {"unscored", evaluator.unscored},
                          {"scored_step", value_or_null(evaluator.scored_step)},
                          {"lag_seconds", to_seconds(evaluator.lag)}});
  }
  Json ranks = Json::array();
  for (const RunStatus::Rank& rank : status.ranks) ranks.push_back(json_of(rank));
  return line_of({{"state", report::name_of(status.state)},
                  {"explanation", status.explanation},
                  {"owner", text_or_null(status.owner)},
                  {"step", value_or_null(status.step)},
                  {"steps", value_or_null(status.steps)},
                  {"metrics", status.metrics},
                  {"steps_per_second", value_or_null(status.steps_per_second)},
                  {"seconds_left", seconds_or_null(status.time_left)},
                  {"time", status.time ? json_of(*status.time) : Json()},
                  {"saving", status.saving ? json_of(*status.saving) : Json()},
                  {"next_save_step", value_or_null(status.next_save_step)},
                  {"checkpoints", status.checkpoints},
                  {"latest", status.latest ? json_of(*status.latest) : Json()},
                  {"best", status.best ? json_of(*status.best) : Json()},
                  {"evaluators", evaluators},
                  {"last_error", text_or_null(status.last_error)},
                  {"ranks", ranks},
                  {"nearby_runs", status.nearby_runs}});
}

std::string to_text(const Verification& verification) {
  std::string text;
  for (const Verification::Problem& problem : verification.problems) {
    text += fmt::format("damaged: {}: {}\n",
                        problem.checkpoint.empty() ? "the log" : problem.checkpoint,
                        one_line(problem.message));
  }
  const std::size_t problems = verification.problems.size();
  text += fmt::format("checked the log and {} ({}): {}\n",
                      count_of(verification.checkpoints, "checkpoint"),
                      format_bytes(verification.bytes),
                      problems == 0 ? "all whole" : count_of(problems, "problem"));
  return text;
}

std::string to_json(const Verification& verification) {
  Json problems = Json::array();
  for (const Verification::Problem& problem : verification.problems) {
    problems.push_back({{"id", text_or_null(problem.checkpoint)}, {"message", problem.message}});
  }
  return line_of({{"checkpoints", verification.checkpoints},
                  {"bytes", verification.bytes},
                  {"problems", problems}});
}

std::string to_text(const Collection& collection, bool dry_run) {
  if (collection.retired.empty() && collection.deleted.empty()) return "nothing to collect\n";
  std::string text;
  for (const std::string& id : collection.retired) {
    text += fmt::format("{} {}\n", dry_run ? "would retire" : "retired", one_line(id));
  }
  for (const std::string& id : collection.deleted) {
    text += fmt::format("{} {}\n", dry_run ? "would delete" : "deleted", one_line(id));
  }
  return text + fmt::format("{} {}\n", dry_run ? "would free" : "freed",
                            format_bytes(collection.bytes_freed));
}

std::string to_json(const Collection& collection, bool dry_run) {
  return line_of({{"retired", collection.retired},
                  {"deleted", collection.deleted},
                  {"bytes_freed", collection.bytes_freed},
                  {"dry_run", dry_run}});
}

}  // namespace stepwell::cli
