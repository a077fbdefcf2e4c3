#include "cli/inspect/output_json.h"
#include "cli/inspect/render.h"
#include "tools/report/figures.h"

namespace stepwell::cli {
namespace {

OutputJson json_of(const RunStatus::Time& time) {
  return {{"seconds", to_seconds(time.total)},
          {"restarts", time.restarts},
          {"lost_to_saves", report::share_of(time.lost_to_saves, time.total)},
          {"lost_to_restarts", report::share_of(time.lost_to_restarts, time.total)}};
}

OutputJson json_of(const RunStatus::Save& save) {
  return {{"step", save.step},
          {"seconds", to_seconds(save.age)},
          {"waiting_for", text_or_null(save.waiting_for)}};
}

OutputJson json_of(const RunStatus::Rank& rank) {
  return {{"rank", rank.rank},
          {"host", rank.host},
          {"step", rank.step},
          {"step_seconds", seconds_or_null(rank.step_time)},
          {"work_seconds", seconds_or_null(rank.work_time)},
          {"waiting", value_or_null(rank.waiting)},
          {"activity", text_or_null(rank.activity)}};
}

OutputJson json_of(const RunStatus::Costs& costs) {
  OutputJson causes = OutputJson::object();
  for (const RunStatus::Costs::Cause& cause : costs.causes) {
    causes[cause.name] = {{"seconds", to_seconds(cause.time)}, {"rank_hours", cause.rank_hours}};
  }
  OutputJson hosts = OutputJson::array();
  for (const RunStatus::Costs::Host& host : costs.hosts) {
    hosts.push_back({{"host", host.name},
                     {"seconds", to_seconds(host.time)},
                     {"rank_hours", host.rank_hours},
                     {"failures", host.failures},
                     {"stalls", host.stalls},
                     {"slow_seconds", to_seconds(host.slow)}});
  }
  return {{"seconds", to_seconds(costs.total)},
          {"useful_share", costs.useful_share},
          {"rank_hours_lost", costs.rank_hours_lost},
          {"failures", costs.failures},
          {"causes", causes},
          {"hosts", hosts},
          {"save_interval_seconds", seconds_or_null(costs.save_interval)},
          {"save_advice", costs.save_advice}};
}

OutputJson json_of(const RunStatus::Slow& slow) {
  return {{"host", slow.host},
          {"ranks", slow.ranks},
          {"whole_host", slow.whole_host},
          {"factor", slow.factor}};
}

OutputJson json_of(const RunStatus::Inspection& inspection) {
  OutputJson stacks = OutputJson::array();
  for (const RunStatus::Stack& stack : inspection.stacks) {
    stacks.push_back({{"count", stack.count}, {"ranks", stack.ranks}, {"lines", stack.lines}});
  }
  return {{"diagnosis", text_or_null(inspection.diagnosis)},
          {"culprits", inspection.culprits},
          {"hosts", inspection.hosts},
          {"stacks", stacks}};
}

OutputJson json_of(const RunStatus::Stall& stall) {
  OutputJson json{{"since", static_cast<double>(stall.since_unix_ms) / 1000},
                  {"seconds", to_seconds(stall.length)},
                  {"step", stall.step}};
  json.update(json_of(stall.found));
  return json;
}

OutputJson json_of(const RunStatus::Regroup& regroup) {
  return {{"time", static_cast<double>(regroup.unix_ms) / 1000},
          {"step", regroup.step},
          {"ranks", regroup.ranks},
          {"change", regroup.change}};
}

template <typename Item>
OutputJson json_of_each(const std::vector<Item>& items) {
  OutputJson json = OutputJson::array();
  for (const Item& item : items) json.push_back(json_of(item));
  return json;
}

}  // namespace

std::string to_json(const RunStatus& status) {
  OutputJson evaluators = OutputJson::array();
  for (const RunStatus::Evaluator& evaluator : status.evaluators) {
    evaluators.push_back({{"name", evaluator.name},
                          {"unscored", evaluator.unscored},
                          {"scored_step", value_or_null(evaluator.scored_step)},
                          {"lag_seconds", to_seconds(evaluator.lag)}});
  }
  return line_of({{"state", report::name_of(status.state)},
                  {"explanation", status.explanation},
                  {"owner", text_or_null(status.owner)},
                  {"step", value_or_null(status.step)},
                  {"steps", value_or_null(status.steps)},
                  {"metrics", status.metrics},
                  {"steps_per_second", value_or_null(status.steps_per_second)},
                  {"seconds_left", seconds_or_null(status.time_left)},
                  {"time", status.time ? json_of(*status.time) : OutputJson()},
                  {"saving", status.saving ? json_of(*status.saving) : OutputJson()},
                  {"next_save_step", value_or_null(status.next_save_step)},
                  {"checkpoints", status.checkpoints},
                  {"latest", status.latest ? json_of(*status.latest) : OutputJson()},
                  {"best", status.best ? json_of(*status.best) : OutputJson()},
                  {"evaluators", evaluators},
                  {"last_error", text_or_null(status.last_error)},
                  {"ranks", json_of_each(status.ranks)},
                  {"nearby_runs", status.nearby_runs},
                  {"ledger", status.costs ? json_of(*status.costs) : OutputJson()},
                  {"slow", json_of_each(status.slow)},
                  {"stall", status.stall ? json_of(*status.stall) : OutputJson()},
                  {"past_stalls", json_of_each(status.past_stalls)},
                  {"regroup_count", status.regroup_count},
                  {"regroups", json_of_each(status.regroups)}});
}

std::string to_json(const RunStatus::Inspection& inspection) {
  return line_of(json_of(inspection));
}

}  // namespace stepwell::cli
