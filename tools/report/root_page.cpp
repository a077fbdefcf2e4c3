#include <algorithm>
#include <future>
#include <map>
#include <set>

#include "base/logger.h"
#include "tools/report/chart.h"
#include "tools/report/pages.h"
#include "tools/report/timeline.h"
#include "tools/trials/record.h"

namespace stepwell::report {
namespace {

constexpr std::size_t kMostDrawnRuns = 100;
constexpr std::size_t kRootPoints = 100;

// A live run's status takes a beat or two to tell.
constexpr std::size_t kReadAhead = 8;

Look trial_look(Trial::State state) {
  using State = Trial::State;
  const char* kind = state == State::kRunning     ? "busy"
                     : state == State::kCompleted ? "good"
                     : state == State::kStopped   ? "idle"
                                                  : "bad";
  return {kind, state_name(state)};
}

struct Drawn {
  std::vector<NamedRun> runs;  // without their curves
  Charts charts;

  void add(const Trial& trial, std::size_t place, std::future<RunHistory> reading) try {
    RunHistory history = reading.get();
    for (const Curve& curve : std::exchange(history.curves, {})) {
      const std::string title = curve.evaluator.empty()
                                    ? curve.name
                                    : fmt::format("{} ({})", curve.name, curve.evaluator);
      Series& series = charts[title].emplace_back(curve, kRootPoints);
      series.label = trial.name;
      series.colour = colour_of(place);
    }
    runs.push_back({trial.name, std::move(history)});
  } catch (const Error& error) {
    // A trial's command need not have made a run.
    if (error.code() == ErrorCode::kNotFound) return;
    Logger().warn("{} is not drawn: {}", trial.name, error.what());
  }
};

Drawn read_trials(const std::vector<Trial>& trials) {
  const std::size_t count = std::min(trials.size(), kMostDrawnRuns);
  Drawn drawn;
  std::vector<std::future<RunHistory>> readings;
  for (std::size_t place = 0; place < count; ++place) {
    while (readings.size() < std::min(count, place + kReadAhead)) {
      readings.push_back(std::async(
          std::launch::async, [&run = trials[readings.size()].run] { return read_history(run); }));
    }
    drawn.add(trials[place], place, std::move(readings[place]));
  }
  return drawn;
}

Html root_tiles(const Ranking& ranking) {
  Html tiles = tile("Runs", std::to_string(ranking.trials.size()), "");
  std::map<Trial::State, int> counts;
  for (const Trial& trial : ranking.trials) ++counts[trial.state];
  for (const auto& [state, count] : counts) {
    std::string label(trial_look(state).word);
    label[0] = static_cast<char>(std::toupper(label[0]));
    tiles += tile(label, std::to_string(count), "");
  }
  if (const Trial& best = ranking.trials.front(); ranking.rule && best.score) {
    tiles += tile("Best " + ranking.rule->metric, fmt::format("{:.6g}", *best.score), best.name);
  }
  return Html("<div class='tiles'>{}</div>\n", tiles);
}

Html trials_table(const Ranking& ranking) {
  std::set<std::string> keys;
  for (const Trial& trial : ranking.trials) {
    for (const auto& [key, value] : trial.params) keys.insert(key);
  }
  Html rows;
  std::size_t place = 0;
  for (const Trial& trial : ranking.trials) {
    Cells cells{trial.score ? fmt::format("{:.6g}", *trial.score) : "",
                trial.checkpoint ? std::to_string(trial.checkpoint->step) : ""};
    for (const std::string& key : keys) {
      cells.push_back(trial.params.contains(key) ? trial.params.at(key) : "");
    }
    const Look look = trial_look(trial.state);
    rows +=
        Html("<tr><td class='{}'><i>●</i>&nbsp;{}</td>{}<td>{} {}</td></tr>\n", colour_of(place++),
             trial.name, table_row(cells), badge(look.kind, look.word), trial.message);
  }
  Cells heads{"Run", ranking.rule ? ranking.rule->metric : "Score", "Step"};
  heads.insert(heads.end(), keys.begin(), keys.end());
  heads.emplace_back("State");
  return table_of(heads, rows);
}

}  // namespace

Html root_page(const std::string& root, const Ranking& ranking) {
  const Drawn drawn = read_trials(ranking.trials);
  Html legend;
  for (std::size_t place = 0; place < ranking.trials.size(); ++place) {
    const std::string colour = colour_of(place);
    legend += Html("<span class='{}'><i>●</i> {}</span>", colour,
                   colour == "rest" ? "the others" : ranking.trials[place].name);
    if (colour == "rest") break;
  }
  const std::string name = last_name(root);
  Html body("<h1>{}</h1><p class='soft'>{}</p>\n{}", name, root, root_tiles(ranking));
  if (ranking.trials.size() > kMostDrawnRuns) {
    body += Html("<p class='soft'>Only the best {} runs are drawn.</p>\n", kMostDrawnRuns);
  }
  body += Html("<h2>Curves <small>by step</small></h2><p class='legend'>{}</p>{}", legend,
               draw_charts(drawn.charts, {}, false));
  body += Html("<h2>Runs <small>best first</small></h2>{}<h2>Timeline</h2>{}",
               trials_table(ranking), root_timeline(drawn.runs));
  return body;
}

}  // namespace stepwell::report
