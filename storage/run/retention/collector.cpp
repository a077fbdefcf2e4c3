#include "storage/run/retention/collector.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/checkpoint/checkpoint_reader.h"
#include "storage/run/ownership/counter_watch.h"
#include "storage/run/retention/pin.h"
#include "storage/run/retention/plan.h"
#include "storage/run/retention/reserve.h"
#include "storage/run/retention/sweeper.h"

namespace stepwell {
namespace {

constexpr std::size_t kMaxRetiredAtOnce = 10'000;
constexpr int kMaxLostRaces = 5;

// A listing of n names is made only once in n / kNamesPerEntry log entries.
constexpr std::int64_t kNamesPerEntry = 256;

Collector::CheckWhole usual_check(const std::shared_ptr<Store>& store, const Env& env,
                                  bool every_byte) {
  return [=](const entry::Publish& published) {
    CheckpointReader reader(store, env, published.id, published.manifest_hash);
    reader.check_sizes();
    for (std::size_t file = 0; every_byte && file < reader.manifest().files.size(); ++file) {
      reader.verify_file(file);
    }
  };
}

bool is_normal(const RunState& state, const CheckpointId& id) {
  const CheckpointRecord* checkpoint = state.find(id);
  return checkpoint != nullptr && checkpoint->passed_over.empty();
}

}  // namespace

class Collector::Impl {
 public:
  Impl(std::shared_ptr<Store> store, RunLog& log, Env env, std::string owner, CheckWhole check)
      : store_(std::move(store)),
        log_(log),
        env_(std::move(env)),
        owner_(std::move(owner)),
        check_whole_(check ? std::move(check) : usual_check(store_, env_, owner_.empty())),
        sweeper_(store_, env_) {}

  Round collect(const CollectOptions& options) {
    log_.refresh();
    require_rights();
    checked_end_ = false;
    if (!owner_.empty()) whole_.reset();
    check_names(options.forget_evaluators);
    if (being_copied()) {
      env_.log.warn(
          "nothing is collected while the copy from {} is unfinished; if `stepwell cp` is no "
          "longer running, run it again",
          log_.state().claim->copy_of);
      return {};
    }
    if (options.dry_run) return rehearse(options);

    Round round;
    const std::int64_t seen = rested_at_;
    bool disk_full = false;
    try {
      log_changes(options, round);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kNoSpace) throw;
      disk_full = true;
    }
    if (disk_full) {
      // Deleting what is dead already needs no entry, and may make room for one.
      scanned_at_.reset();
      sweep(round);
      log_changes(options, round);
    }
    const std::optional<Duration> grace_left = sweep(round);
    if (log_.state().sequence != seen || round.done.bytes_freed > 0) {
      tend_reserve(*store_, log_.state());
    }
    rested_at_ = log_.state().sequence;
    round.pending = plan_.held_back || grace_left || planned_at_ != log_.state().sequence;
    round.waiting_for = describe_waits(grace_left);
    return round;
  }

 private:
  struct PinWatch {
    CounterWatch counter;
    Instant next_look;
  };

  // Scores, passed-over marks and shared files may still be on their way.
  [[nodiscard]] bool being_copied() const { return log_.state().is_copy() && !log_.state().finish; }

  void require_rights() const {
    log_.require_writable();
    if (!owner_.empty()) log_.state().require_owner(owner_);
    if (!log_.state().claim) {
      throw make_error(ErrorCode::kNotFound, "there is no run at {}", store_->url(""));
    }
  }

  // Once in a round that destroys anything: is this the whole log, and still the same run?
  void check_end() {
    if (checked_end_) return;
    const std::int64_t head = log_.state().sequence;
    if (!store_->is_local() || !listed_at_ || head - *listed_at_ >= head / kNamesPerEntry) {
      listed_at_ = log_.look_past_end().sequence;
    }
    log_.confirm_head();
    require_rights();
    checked_end_ = true;
  }

  void check_names(const std::vector<std::string>& names) const {
    if (names.empty()) return;
    const RunState& state = log_.state();
    std::vector<std::string> known;
    for (const auto& [name, latest_only] : state.awaited()) known.push_back(name);
    for (const std::string& name : names) {
      if (std::ranges::count(known, name) > 0 || state.forgotten.contains(name)) continue;
      throw make_error(ErrorCode::kInvalid, "the run has no evaluator named '{}'; it waits for {}",
                       name, known.empty() ? "none" : join(known, ", "));
    }
  }

  void log_changes(const CollectOptions& options, Round& round) {
    for (const std::string& name : options.forget_evaluators) {
      check_end();
      log_.append([&](const RunState& state) -> std::optional<entry::Change> {
        if (!state.awaited().contains(name)) return std::nullopt;
        return entry::Unregister{name};
      });
    }
    lapse_pins();
    if (planned_at_ == log_.state().sequence && planned_for_ == options.passed_over) return;
    retire(options.passed_over, round);
  }

  void lapse_pins() {
    const auto& pins = log_.state().pins;
    std::erase_if(pin_watches_, [&](const auto& watch) { return !pins.contains(watch.first); });
    std::vector<entry::Pin> lapsed;
    for (const auto& [token, pin] : pins) {
      PinWatch& watch = pin_watches_.try_emplace(token, PinWatch{{}, Instant::min()}).first->second;
      const Instant began = env_.clock->now();
      if (began < watch.next_look) continue;
      const std::optional<std::uint64_t> reading = read_pin_counter(*store_, token);
      watch.counter.observe(reading, began, env_.clock->now());
      // `gc` has a user waiting, while a job must keep its idle rounds cheap.
      if (!owner_.empty()) watch.next_look = began + pin.timeout / 8;
      const Duration patience = pin.timeout + store_->change_lag();
      if (watch.counter.stood_still(patience, store_->absence_lag())) lapsed.push_back(pin);
    }
    for (const entry::Pin& pin : lapsed) {
      check_end();
      release_pin(*store_, log_, pin.pin, true);
      env_.log.info("the pin of {} on step {} has lapsed: it was not renewed for {}", pin.reader,
                    pin.id.step, format_duration(pin.timeout));
    }
  }

  void retire(bool passed_over, Round& round) {
    const std::int64_t published = log_.state().published_count;
    for (int lost = 0; lost < kMaxLostRaces;) {
      plan_ = plan_retention(log_.state(), passed_over, whole_);
      if (plan_.retire.empty()) break;
      check_end();
      if (!find_whole()) break;
      entry::Retire change;
      const bool logged = log_.append([&](const RunState& state) -> std::optional<entry::Change> {
        if (being_copied() || !is_normal(state, *whole_)) return std::nullopt;
        change = first_batch(plan_retention(state, passed_over, whole_));
        if (change.ids.empty()) return std::nullopt;
        return change;
      });
      if (!logged) {
        ++lost;
        continue;
      }
      for (const CheckpointId& id : change.ids) {
        sweeper_.add(id);
        round.done.retired.push_back(id.str());
      }
      warn_of_unscored(change);
      warn_if_none_is_best();
    }
    // A plan spares `whole_`, which a checkpoint that came meanwhile may replace.
    planned_at_ = published == log_.state().published_count ? log_.state().sequence : 0;
    planned_for_ = passed_over;
  }

  [[nodiscard]] entry::Retire first_batch(RetentionPlan plan) const {
    if (plan.retire.size() > kMaxRetiredAtOnce) plan.retire.resize(kMaxRetiredAtOnce);
    entry::Retire change{owner_, std::move(plan.retire), {}};
    for (const CheckpointId& id : change.ids) {
      if (!plan.unscored.empty()) change.unscored.insert(plan.unscored.extract(id.str()));
    }
    return change;
  }

  void warn_of_unscored(const entry::Retire& change) const {
    std::map<std::string, std::vector<std::string>> steps;
    for (const auto& [id, names] : change.unscored) {
      steps[names].push_back(std::to_string(CheckpointId::parse(id)->step));
    }
    for (const auto& [names, dropped] : steps) {
      env_.log.warn(
          "retired step {} unscored: evaluator {} is more than keep.unscored ({}) "
          "checkpoints behind",
          join(dropped, ", "), names, log_.state().claim->keep.unscored);
    }
  }

  // With no evaluator, or a mistyped metric, the best checkpoint would be lost without a word.
  void warn_if_none_is_best() {
    const RunState& state = log_.state();
    const std::optional<Best>& rule = state.claim->keep.best;
    if (!rule || state.best() != nullptr || std::exchange(warned_of_best_, true)) return;
    std::set<std::string> found;
    for (const CheckpointRecord& checkpoint : state.checkpoints) {
      for (const auto& [metric, value] : checkpoint.metrics()) found.insert(metric);
    }
    env_.log.warn(
        "keep.best spares nothing so far: checkpoints are being retired, and none has a score for "
        "'{}'{} (their metrics: {}); start a named evaluator that reports it, or list one in "
        "keep.evaluators so that retention waits for it",
        rule->metric, rule->evaluator.empty() ? "" : " from '" + rule->evaluator + "'",
        found.empty() ? "none" : join({found.begin(), found.end()}, ", "));
  }

  // Sets `whole_` to the newest checkpoint that passes the check.
  bool find_whole() {
    if (whole_ && is_normal(log_.state(), *whole_)) return true;
    whole_.reset();
    for (int lost = 0; lost < kMaxLostRaces;) {
      const std::optional<entry::Publish> candidate = next_candidate();
      if (!candidate) break;
      std::optional<Error> failure;
      try {
        check_whole_(*candidate);
        whole_ = candidate->id;
        return true;
      } catch (const Error& error) {
        failure = error;
      }
      const Error cause = explain_failed_read(*store_, log_, env_, candidate->id, *failure);
      if (cause.code() == ErrorCode::kRetired) {
        ++lost;
        continue;
      }
      if (cause.code() != ErrorCode::kDamaged) throw Error(cause);
      damaged_.insert(candidate->id.str());
      env_.log.warn("step {} is damaged, so retention looks for an older checkpoint to keep: {}",
                    candidate->id.step, cause.what());
    }
    if (!next_candidate() && warned_at_ != log_.state().published_count) {
      env_.log.warn(
          "no checkpoint is whole, so nothing that was published is deleted; "
          "`stepwell verify` shows the damage");
      warned_at_ = log_.state().published_count;
    }
    return false;
  }

  [[nodiscard]] std::optional<entry::Publish> next_candidate() const {
    for (const CheckpointRecord& checkpoint : std::views::reverse(log_.state().checkpoints)) {
      if (checkpoint.passed_over.empty() && !damaged_.contains(checkpoint.published.id.str())) {
        return checkpoint.published;
      }
    }
    return std::nullopt;
  }

  bool may_delete(bool sealed) {
    check_end();
    if (being_copied()) return false;
    return !sealed || log_.state().published_count == 0 || find_whole();
  }

  std::optional<Duration> sweep(Round& round) {
    const RunState& state = log_.state();
    const std::int64_t pause = 1 + (std::ssize(state.checkpoints) / kNamesPerEntry);
    const bool ended = state.finish && state.sequence != scanned_at_;
    if (!scanned_at_ || state.sequence - *scanned_at_ >= pause || ended ||
        state.abandoned_count != abandoned_seen_) {
      const std::int64_t sequence = state.sequence;
      const std::int64_t abandoned = state.abandoned_count;
      sweeper_.scan(log_, false);
      require_rights();
      scanned_at_ = sequence;
      abandoned_seen_ = abandoned;
    }
    return sweeper_.sweep(
        state, [&](bool sealed) { return may_delete(sealed); }, false, round.done);
  }

  // A dry run, played on a copy of the state.
  Round rehearse(const CollectOptions& options) {
    Sweeper sweeper(store_, env_);
    sweeper.scan(log_, true);
    check_end();
    const auto imagine = [&] {
      RunState state = log_.state();
      for (const std::string& name : options.forget_evaluators) {
        state.apply({state.sequence, 0, entry::Unregister{name}, {}});
      }
      return state;
    };
    RunState state = imagine();
    RetentionPlan plan = plan_retention(state, options.passed_over, std::nullopt);
    if (!plan.retire.empty()) {
      const bool found = find_whole();
      state = imagine();
      plan = found ? plan_retention(state, options.passed_over, whole_) : RetentionPlan{};
    }
    Round round;
    round.pending = plan.held_back;
    for (const CheckpointId& id : plan.retire) {
      sweeper.add(id);
      round.done.retired.push_back(id.str());
    }
    state.apply({state.sequence, 0, entry::Retire{owner_, plan.retire, {}}, {}});
    sweeper.sweep(state, [&](bool sealed) { return may_delete(sealed); }, true, round.done);
    return round;
  }

  [[nodiscard]] std::string describe_waits(std::optional<Duration> grace_left) const {
    std::vector<std::string> waits;
    for (const std::string& token : plan_.pins) {
      const auto pin = log_.state().pins.find(token);
      const auto watch = pin_watches_.find(token);
      if (pin == log_.state().pins.end()) continue;
      if (watch != pin_watches_.end() && watch->second.counter.has_moved()) continue;
      waits.push_back(fmt::format("the pin of {} on step {} to be renewed or to lapse (up to {})",
                                  pin->second.reader, pin->second.id.step,
                                  format_duration(pin->second.timeout)));
    }
    if (grace_left) {
      waits.push_back(
          fmt::format("keep.grace ({}) to pass", format_duration(log_.state().claim->keep.grace)));
    }
    return join(waits, ", and for ");
  }

  std::shared_ptr<Store> store_;
  RunLog& log_;
  Env env_;
  std::string owner_;
  CheckWhole check_whole_;
  Sweeper sweeper_;
  std::map<std::string, PinWatch> pin_watches_;
  std::optional<CheckpointId> whole_;
  std::set<std::string> damaged_;
  RetentionPlan plan_;
  bool planned_for_ = false;  // CollectOptions::passed_over
  bool checked_end_ = false;
  bool warned_of_best_ = false;
  std::int64_t abandoned_seen_ = 0;
  std::int64_t warned_at_ = 0;  // RunState::published_count

  // The log's sequence when each of these was last done.
  std::int64_t planned_at_ = 0;
  std::int64_t rested_at_ = 0;
  std::optional<std::int64_t> scanned_at_;
  std::optional<std::int64_t> listed_at_;
};

Collector::Collector(std::shared_ptr<Store> store, RunLog& log, Env env, std::string owner)
    : Collector(std::move(store), log, std::move(env), std::move(owner), {}) {}

Collector::Collector(std::shared_ptr<Store> store, RunLog& log, Env env, std::string owner,
                     CheckWhole check_whole)
    : impl_(std::make_unique<Impl>(std::move(store), log, std::move(env), std::move(owner),
                                   std::move(check_whole))) {}

Collector::~Collector() = default;

Collector::Round Collector::collect(const CollectOptions& options) {
  return impl_->collect(options);
}

}  // namespace stepwell
