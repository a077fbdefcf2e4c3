#include <stepwell/trials.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <thread>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/checkpoint/checkpoint_reader.h"
#include "storage/run/reading/run_view.h"
#include "storage/run/retention/pin.h"
#include "tools/trials/survey.h"

namespace stepwell {
namespace {

constexpr int kMaxRetirements = 100;
constexpr const char* kHolder = "stepwell best";

bool may_retire(const RunState& run) {
  const bool complete = run.finish && run.finish->outcome == entry::Finish::Outcome::kCompleted;
  return !complete && run.claim->keep.last != Keep::kAll;
}

void verify_all(RunView& view, const entry::Publish& published) try {
  CheckpointReader reader(view.store(), view.env(), published.id, published.manifest_hash);
  for (std::size_t file = 0; file < reader.manifest().files.size(); ++file) {
    reader.verify_file(file);
  }
} catch (const Error& error) {
  throw view.with_log([&](RunLog& log) {
    return explain_failed_read(*view.store(), log, view.env(), published.id, error);
  });
}

// Nobody renews this pin. It replaces those of earlier calls, so that polling piles none up.
void leave_pin(RunView& view, const CheckpointId& id, Duration hold) {
  view.with_log([&](RunLog& log) {
    const auto earlier = log.state().pins;
    const entry::Pin left = take_pin(*view.store(), log, view.env(), id, kHolder, hold);
    for (const auto& [token, pin] : earlier) {
      if (pin.id == id && pin.reader == kHolder && pin.timeout <= left.timeout) {
        release_pin(*view.store(), log, token);
      }
    }
  });
}

// Checks every byte of a run's checkpoint and, if retention may yet take it, leaves a pin that
// lapses after `options.hold`. Throws kRetired or kDamaged.
void assure_checkpoint(const std::string& run, const std::string& id, const RankOptions& options) {
  const auto view =
      std::make_shared<RunView>(run, ReaderOptions{.log = options.log},
                                Env::system(options.log, options.interrupted), open_store);
  view->refresh();
  bool needs_pin = false;
  const entry::Publish published = view->with_log([&](const RunLog& log) {
    const CheckpointRecord* record = log.state().find(CheckpointId::parse(id).value());
    if (record == nullptr) throw make_error(ErrorCode::kRetired, "{} has been retired", id);
    needs_pin = may_retire(log.state());
    return record->published;
  });
  const Lease lease = needs_pin ? view->pin(published.id) : Lease();
  verify_all(*view, published);
  if (!lease.token().empty() && options.hold > Duration::zero()) {
    leave_pin(*view, published.id, options.hold);
  }
}

// A host language may be able to answer only on the thread that called.
std::function<bool()> asked_on_this_thread(std::function<bool()> interrupted) {
  if (!interrupted) return {};
  return [ask = std::move(interrupted), caller = std::this_thread::get_id(),
          answer = std::make_shared<std::atomic<bool>>(false)] {
    if (std::this_thread::get_id() == caller && ask()) *answer = true;
    return answer->load();
  };
}

class Ranker {
 public:
  Ranker(const std::string& root, const RankOptions& options)
      : options_(options),
        env_(Env::system(options.log, asked_on_this_thread(options.interrupted))),
        root_(open_store(root, env_)),
        found_(survey_trials(root_, env_)),
        rule_(choose_rule(found_, options)) {
    for (SurveyedTrial& found : found_) entries_.push_back({scored(found), &found});
    sort();
  }

  void assure(std::size_t top) {
    if (entries_.empty() || !entries_.front().trial.score) throw nothing_to_rank();
    while (true) {
      const auto end =
          entries_.begin() + static_cast<std::ptrdiff_t>(std::min(top, entries_.size()));
      const auto next = std::find_if(entries_.begin(), end, [](const Entry& entry) {
        return entry.trial.score && entry.trial.checkpoint && !entry.assured;
      });
      if (next == end) break;
      try_checkpoint(*next);
      if (!next->assured) sort();
    }
    if (entries_.front().trial.score) return;
    if (damage_.empty()) throw nothing_to_rank();
    throw make_error(ErrorCode::kDamaged, "no checkpoint with a score under {} verifies: {}",
                     root_->url(""), damage_);
  }

  [[nodiscard]] Ranking take() {
    Ranking ranking{rule_, {}};
    for (Entry& entry : entries_) ranking.trials.push_back(std::move(entry.trial));
    return ranking;
  }

 private:
  struct Entry {
    Trial trial;
    SurveyedTrial* source = nullptr;
    bool assured = false;
    int retirements = 0;
  };

  [[nodiscard]] bool beats(double value, std::optional<double> other) const {
    if (std::isnan(value)) return false;
    return !other || (rule_->mode == Best::Mode::kMax ? value > *other : value < *other);
  }

  [[nodiscard]] Trial scored(const SurveyedTrial& found) const {
    Trial trial = found.trial;
    const CheckpointRecord* chosen = nullptr;
    bool any_has_metric = false;
    for (const CheckpointRecord& record : found.run.checkpoints) {
      if (!record.passed_over.empty()) continue;
      const std::optional<double> value = rule_ ? record.value_for(*rule_) : std::nullopt;
      any_has_metric = any_has_metric || value;
      if (found.bad_ids.contains(record.published.id.str())) continue;
      const bool wins = value && beats(*value, trial.score);
      if (wins || !trial.score) chosen = &record;
      if (wins) trial.score = value;
    }
    // What a command printed at its end describes its last checkpoint, and no other.
    if (rule_ && !any_has_metric && chosen == found.run.latest()) {
      const auto printed = trial.metrics.find(rule_->metric);
      if (printed != trial.metrics.end() && !std::isnan(printed->second)) {
        trial.score = printed->second;
      }
    }
    if (chosen != nullptr) {
      trial.checkpoint = info_of(*found.store, *chosen, found.run.best());
      for (const auto& [name, value] : trial.checkpoint->metrics) trial.metrics[name] = value;
    }
    if (trial.score) trial.metrics[rule_->metric] = *trial.score;
    return trial;
  }

  void sort() {
    std::ranges::sort(entries_, [&](const Entry& one, const Entry& other) {
      if (one.trial.score == other.trial.score) return one.trial.name < other.trial.name;
      return one.trial.score && beats(*one.trial.score, other.trial.score);
    });
  }

  void try_checkpoint(Entry& entry) {
    SurveyedTrial& found = *entry.source;
    const CheckpointInfo checkpoint = *entry.trial.checkpoint;
    try {
      assure_checkpoint(entry.trial.run, checkpoint.id, options_);
      entry.assured = true;
      return;
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kDamaged) {
        env_.log.warn("leaving out step {} of {}: {}", checkpoint.step, entry.trial.name,
                      error.what());
        damage_ = error.what();
        found.bad_ids.insert(checkpoint.id);
      } else if (error.code() == ErrorCode::kRetired && ++entry.retirements < kMaxRetirements) {
        found.run = RunLog(found.store, env_).refresh();
      } else {
        throw;
      }
    }
    entry.trial = scored(found);
  }

  [[nodiscard]] Error nothing_to_rank() const {
    const std::string root = root_->url("");
    if (found_.empty()) {
      return make_error(ErrorCode::kNotFound,
                        "there is no run directly under {}; name the folder that holds the runs",
                        root);
    }
    const std::set<std::string> names = metric_names(found_);
    const std::string known = join({names.begin(), names.end()}, ", ");
    if (names.empty()) {
      const Trial& first = entries_.front().trial;
      return make_error(
          ErrorCode::kNotFound,
          "none of the {} runs under {} has a score yet; wait for one, or score them "
          "with `stepwell eval` or `stepwell watch --name`{}",
          found_.size(), root,
          first.message.empty() ? "" : fmt::format(". {}: {}", first.name, first.message));
    }
    if (!rule_) {
      return make_error(ErrorCode::kNotFound,
                        "the runs under {} do not agree on what is best; name the metric and its "
                        "mode (--metric, --mode). They have: {}",
                        root, known);
    }
    return make_error(ErrorCode::kNotFound,
                      "no run under {} has a number for '{}'{} yet; --metric chooses among: {}",
                      root, rule_->metric,
                      rule_->evaluator.empty() ? "" : fmt::format(" from '{}'", rule_->evaluator),
                      known);
  }

  const RankOptions& options_;
  Env env_;
  std::shared_ptr<Store> root_;
  std::vector<SurveyedTrial> found_;
  std::optional<Best> rule_;
  std::vector<Entry> entries_;
  std::string damage_;  // the last that was met
};

}  // namespace

Ranking list_trials(const std::string& root, const RankOptions& options) {
  return Ranker(root, options).take();
}

Ranking best_trials(const std::string& root, std::size_t top, const RankOptions& options) {
  if (top == 0) throw invalid("ask for at least one of the best trials");
  Ranker ranker(root, options);
  ranker.assure(top);
  return ranker.take();
}

}  // namespace stepwell
