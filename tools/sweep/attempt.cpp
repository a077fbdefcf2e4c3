#include "tools/sweep/attempt.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/hash.h"
#include "base/words.h"
#include "storage/run/log/log_files.h"
#include "storage/run/log/run_log.h"
#include "storage/run/ownership/claim.h"
#include "tools/sweep/plan.h"
#include "tools/trials/folder_store.h"
#include "tools/trials/record.h"

namespace stepwell::sweep {
namespace {

constexpr Duration kOutputEvery = std::chrono::seconds(5);

// Slurm signals a trial and its sweep at once, and the trial can end before the sweep has noticed.
bool stop_is_pending() {
  sigset_t pending;
  sigpending(&pending);
  return std::ranges::any_of(std::array{SIGTERM, SIGUSR1, SIGINT, SIGHUP},
                             [&](int number) { return sigismember(&pending, number) == 1; });
}

class TrialAttempt {
  using Kind = TrialReport::Kind;
  using State = Trial::State;

 public:
  TrialAttempt(const TrialOrder& order, SweepSite& site, const SlotPlace& slot)
      : order_(order), site_(site), slot_(slot), store_(folder_store(site.root, order.name)) {}

  TrialReport run() {
    const std::optional<TrialRecord> last = read_trial_record(*store_);
    if (last) {
      if (std::optional<TrialReport> verdict = reason_to_leave(*last)) return *verdict;
    }
    if (site_.stop != StopLevel::kNone) return report(Kind::kStopped);
    if (!site_.probed) probe_store(*store_, site_.env);
    site_.probed = true;

    record_ = {.number = last ? last->number : 0,
               .params = order_.params,
               .recipe = order_.recipe,
               .sweep = order_.sweep,
               .process = self_,
               .timeout = std::max(order_.timeout, 3 * beat_every())};
    if (!order_.refusal.empty()) return end(State::kFailed, order_.refusal);
    if (!append(State::kRunning, "")) return lost_race();
    resumed_ = last.has_value();
    return run_command();
  }

 private:
  [[nodiscard]] TrialReport report(Kind kind, std::string message = "") const {
    return {order_.index, kind, std::move(message)};
  }

  [[nodiscard]] Duration beat_every() const {
    using namespace std::chrono_literals;
    return std::clamp<Duration>(order_.timeout / 5, store_->is_local() ? 50ms : 1000ms, 2s);
  }

  [[nodiscard]] Duration look_again() const {
    return std::chrono::milliseconds(store_->is_local() ? 100 : 1000);
  }

  [[nodiscard]] TrialReport lost_race() const {
    return {order_.index,
            Kind::kHeld,
            {},
            {.record = record_.number, .timeout = record_.timeout, .look_again = look_again()}};
  }

  [[nodiscard]] TrialReport held_by(const TrialRecord& last) const {
    const std::optional<std::string> counter = store_->read(kTrialCounterKey, kKiB);
    return {order_.index,
            Kind::kHeld,
            last.process.str(),
            {last.number, counter ? std::optional(hash_text(*counter).low) : std::nullopt,
             is_known_dead(last.process, self_), last.timeout + store_->change_lag(),
             store_->absence_lag(), look_again()}};
  }

  [[nodiscard]] std::optional<TrialReport> reason_to_leave(const TrialRecord& last) const {
    if (last.state == State::kRunning && last.number != order_.displaces) return held_by(last);
    if (last.state == State::kCompleted) return unless_changed(last);
    if (last.state != State::kFailed) return std::nullopt;

    // Only a later sweep tries again, not one that shares the work.
    const bool sharing = last.sweep == order_.sweep || order_.was_held ||
                         (is_neighbour(last.process, self_) && !process_has_ended(last.process));
    if (!sharing) return std::nullopt;
    return report(Kind::kFailed, fmt::format("under {}: {}", last.process.str(), last.message));
  }

  [[nodiscard]] std::optional<TrialReport> unless_changed(const TrialRecord& last) const {
    if (last.recipe == order_.recipe) return report(Kind::kSkipped);
    if (!order_.built_in || last.recipe.contains("command")) {
      return report(Kind::kSkipped, "another command");
    }
    if (!order_.refusal.empty()) return report(Kind::kFailed, order_.refusal);
    for (const auto& [key, value] : order_.recipe) {
      const auto before = last.recipe.find(key);
      if (may_change_in_trial(key) || before == last.recipe.end() || before->second == value) {
        continue;
      }
      return report(Kind::kFailed,
                    fmt::format("it was finished with {} {}, not {}, and is left as it is; give "
                                "this sweep another root",
                                key, before->second, value));
    }
    return std::nullopt;
  }

  bool append(State state, const std::string& message) {
    ++record_.number;
    record_.state = state;
    record_.message = message;
    return add_trial_record(*store_, site_.env, record_);
  }

  TrialReport end(State state, const std::string& message) {
    if (!append(state, state == State::kFailed ? message : "")) return lost_race();
    return report(state == State::kCompleted ? Kind::kCompleted
                  : state == State::kStopped ? Kind::kStopped
                                             : Kind::kFailed,
                  message);
  }

  TrialReport run_command() {
    bear([&] { store_->remove_temporaries("trial"); });
    const Instant began = site_.env.clock->now();
    const Invocation invocation =
        trial_invocation(order_, store_->url(""), has_entries(*store_), slot_);
    std::optional<TrialProcess> process;
    try {
      process.emplace(invocation, earlier_output());
    } catch (const std::exception& error) {
      return end(State::kFailed, error.what());
    }
    const bool still_ours = supervise(*process);
    asked_to_stop_ = stop_is_pending() || site_.stop != StopLevel::kNone;
    if (!still_ours) {
      site_.env.log.warn("{}: another sweep took it over while this one was silent", order_.name);
      ++record_.number;
      return lost_race();
    }
    bear([&] {
      if (process->printed() > 0) store_->put(kTrialOutputKey, process->output());
      if (beats_ > 0) store_->remove({std::string(kTrialCounterKey)});
    });
    const int status = process->status();
    if (status == 0 && !may_have_quit_early()) {
      const Score score = process->score();
      record_.metrics = score.metrics;
      if (!score.warning.empty()) site_.env.log.warn("{}: {}", order_.name, score.warning);
      return end(State::kCompleted,
                 fmt::format("in {}{}", format_duration(site_.env.clock->now() - began), scores()));
    }
    if (status == 0 || status == kExitStopped || asked_to_stop_) {
      return end(State::kStopped, "");
    }
    const std::string words = process->last_words();
    return end(State::kFailed,
               launch::describe_status(status) + (words.empty() ? "" : ": " + words));
  }

  // Many programs answer TERM by saving and exiting with 0. Their run knows better.
  [[nodiscard]] bool may_have_quit_early() const {
    const std::optional<entry::Finish> finish = read_run().finish;
    if (finish && finish->outcome == entry::Finish::Outcome::kCompleted) return false;
    return asked_to_stop_ || (finish && finish->outcome == entry::Finish::Outcome::kStopped);
  }

  [[nodiscard]] RunState read_run() const {
    return RunLog(folder_store(site_.root, order_.name, Syncing::kNo), site_.env).refresh();
  }

  [[nodiscard]] std::string scores() const {
    Metrics metrics = record_.metrics;
    if (metrics.empty()) {
      const RunState run = read_run();
      const CheckpointRecord* shown = run.best() != nullptr ? run.best() : run.latest();
      if (shown != nullptr) metrics = shown->metrics();
    }
    return metrics.empty() ? "" : ": " + format_metrics(metrics);
  }

  [[nodiscard]] std::string earlier_output() {
    std::string text;
    if (resumed_) bear([&] { text = store_->read(kTrialOutputKey, 2 * kMiB).value_or(""); });
    return text;
  }

  // False if the trial was taken over, which ends the command.
  bool supervise(TrialProcess& process) {
    Instant next_beat = site_.env.clock->now() + beat_every();
    Instant next_output = site_.env.clock->now() + kOutputEvery;
    std::uint64_t written = 0;
    bool displaced = false;
    while (true) {
      const StopLevel stop =
          std::max<StopLevel>(site_.stop, displaced ? StopLevel::kAsked : StopLevel::kNone);
      if (!process.advance(stop)) return !displaced;
      const Instant now = site_.env.clock->now();
      if (displaced || now < next_beat) continue;
      bear([&] {
        displaced = has_trial_record(*store_, record_.number + 1);
        if (displaced) return;
        store_->put(kTrialCounterKey,
                    fmt::format("{{\"record\":{},\"counter\":{}}}\n", record_.number, ++beats_));
        if (now < next_output || written == process.printed()) return;
        written = process.printed();
        store_->put(kTrialOutputKey, process.output());
        next_output = now + kOutputEvery;
      });
      next_beat = site_.env.clock->now() + beat_every();
    }
  }

  // The trial is worth more than its counter or its output.
  void bear(const std::function<void()>& write) {
    try {
      write();
    } catch (const Error& error) {
      if (std::exchange(warned_, true)) return;
      site_.env.log.warn("{}: cannot keep its counter and output: {}", order_.name, error.what());
    }
  }

  const TrialOrder& order_;
  SweepSite& site_;
  const SlotPlace& slot_;
  const std::shared_ptr<Store> store_;
  const entry::Process self_ = this_process();
  TrialRecord record_;
  std::uint64_t beats_ = 0;
  bool resumed_ = false;
  bool asked_to_stop_ = false;
  bool warned_ = false;
};

}  // namespace

TrialReport attempt_trial(const TrialOrder& order, SweepSite& site, const SlotPlace& slot) {
  try {
    return TrialAttempt(order, site, slot).run();
  } catch (...) {
    const Error error = current_error();
    const bool stopped = error.code() == ErrorCode::kInterrupted;
    return {order.index, stopped ? TrialReport::Kind::kStopped : TrialReport::Kind::kUnrecorded,
            error.what()};
  }
}

}  // namespace stepwell::sweep
