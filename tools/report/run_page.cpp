#include <algorithm>
#include <map>
#include <ranges>
#include <span>
#include <utility>

#include "base/words.h"
#include "tools/report/chart.h"
#include "tools/report/costs.h"
#include "tools/report/figures.h"
#include "tools/report/pages.h"
#include "tools/report/timeline.h"

namespace stepwell::report {
namespace {

constexpr std::size_t kRunPoints = 240;
constexpr std::size_t kMostTableRows = 500;

Html state_badge(RunStatus::State state) {
  using State = RunStatus::State;
  std::string word(name_of(state));
  std::ranges::replace(word, '_', ' ');
  if (state == State::kCompleted) return badge("good", word);
  if (state == State::kStopped) return badge("idle", word);
  return badge(state == State::kStarting || state == State::kTraining ? "busy" : "bad", word);
}

Html run_tiles(const RunHistory& run) {
  const RunStatus& status = run.status;
  Html tiles = tile("Step", status.step ? std::to_string(*status.step) : "–",
                    status.steps ? fmt::format("of {}", *status.steps) : "");
  const auto failed =
      std::ranges::count(run.saves, RunHistory::Save::Fate::kFailed, &RunHistory::Save::fate);
  tiles += tile("Checkpoints", std::to_string(status.checkpoints),
                fmt::format("kept of {}{}", std::ssize(run.saves) - failed,
                            failed > 0 ? "; " + count_of(failed, "failed save") : ""));
  if (status.best) {
    tiles += tile("Best", fmt::format("step {}", status.best->step), status.best->id);
  }
  if (const auto& costs = status.costs) {
    tiles += tile("Time", format_duration(costs->total),
                  status.time_left ? format_duration(*status.time_left) + " left"
                                   : "in " + count_of(run.jobs.size(), "job"));
    tiles += tile("Useful", format_share(costs->useful_share),
                  format_duration(costs->causes.front().time) + " of training");
    tiles += tile("Rank-hours lost", format_rank_hours(costs->rank_hours_lost),
                  "with " + count_of(costs->failures, "failure"));
  }
  return Html("<div class='tiles'>{}</div>\n", tiles);
}

// Curves of one name share a chart, and each source keeps its colour throughout.
Html run_charts(const RunHistory& run) {
  std::map<std::string, std::size_t> colours{{"", 0}};
  Charts by_name;
  for (const Curve& curve : std::views::reverse(run.curves)) {
    Series& series = by_name[curve.name].emplace_back(curve, kRunPoints);
    series.label = curve.evaluator.empty() ? "training" : curve.evaluator;
    series.colour = colour_of(colours.try_emplace(curve.evaluator, colours.size()).first->second);
  }
  std::vector<std::int64_t> restarts;
  for (const RunHistory::Job& job : run.jobs) {
    if (job.first_step > 0) restarts.push_back(job.first_step);
  }
  return draw_charts(by_name, restarts, true);
}

Html left_out(std::size_t count) {
  if (count <= kMostTableRows) return {};
  return Html("<p class='soft'>These are the last {} of {}.</p>\n", kMostTableRows, count);
}

std::size_t first_shown(std::size_t count) { return count - std::min(count, kMostTableRows); }

Html jobs_table(const std::vector<RunHistory::Job>& jobs) {
  Html rows;
  for (std::size_t i = first_shown(jobs.size()); i < jobs.size(); ++i) {
    const RunHistory::Job& job = jobs[i];
    const Look look = look_of(job.end);
    rows += Html(
        "<tr>{}<td>{} {}</td></tr>\n",
        table_row({std::to_string(i + 1), format_time(job.began_unix_ms), job.process,
                   std::to_string(job.ranks),
                   fmt::format("{}–{}{}", job.first_step, job.last_step,
                               job.from_memory ? ", from memory" : "")}),
        badge(look.kind, look.word),
        job.end == RunHistory::Job::End::kVanished ? "killed, cut off or replaced" : job.error);
  }
  return Html("{}{}", left_out(jobs.size()),
              table_of({"Job", "Began", "Process", "Ranks", "Steps", "End"}, rows));
}

Html saves_table(const std::vector<RunHistory::Save>& saves) {
  Html rows;
  for (const RunHistory::Save& save : std::span(saves).subspan(first_shown(saves.size()))) {
    const bool failed = save.fate == RunHistory::Save::Fate::kFailed;
    const Look look = look_of(save.fate);
    rows +=
        Html("<tr>{}<td>{} {}</td></tr>\n",
             table_row({std::to_string(save.step), save.id, format_time(save.unix_ms),
                        failed ? "" : format_bytes(save.bytes),
                        failed ? "" : fmt::format("rank {}", save.writer)}),
             badge(save.fate == RunHistory::Save::Fate::kRetired ? "idle" : look.kind, look.word),
             save.reason);
  }
  return Html("{}{}", left_out(saves.size()),
              table_of({"Step", "Id", "Time", "Size", "Writer", "Fate"}, rows));
}

}  // namespace

Html run_page(const RunHistory& run) {
  const std::string name = last_name(run.location);
  Html body("<h1>{} {}</h1><p class='soft'>{} · {}</p>\n{}", name, state_badge(run.status.state),
            run.location, run.status.explanation, run_tiles(run));
  if (!run.status.last_error.empty()) {
    body += Html("<div class='card error'><b>Last error:</b> {}</div>\n", run.status.last_error);
  }
  body += Html("<h2>Curves <small>by step</small></h2>{}<h2>Timeline</h2>{}{}{}<h2>Jobs</h2>{}",
               run_charts(run), run_timeline(run), costs_section(run.status),
               stalls_section(run.stalls), jobs_table(run.jobs));
  body += Html("<details><summary>Saves</summary>{}</details>\n", saves_table(run.saves));
  if (!run.identity.empty()) {
    Html rows;
    for (const auto& [key, value] : run.identity)
      rows += Html("<tr>{}</tr>\n", table_row({key, value}));
    body += Html("<details><summary>What it trains</summary>{}</details>\n",
                 table_of({"Key", "Value"}, rows));
  }
  return body;
}

}  // namespace stepwell::report
