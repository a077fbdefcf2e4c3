#include "storage/run/reading/status.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/curves/job_record.h"
#include "storage/run/ownership/claim.h"
#include "storage/run/reading/nearby.h"

namespace stepwell {
namespace {

using namespace std::chrono_literals;
using State = RunStatus::State;

// Every save waits for its ranks for a moment.
constexpr Duration kSlowSave = 1s;

// A few beats, and enough that a busy machine does not look dead.
Duration silence_after(const entry::Claim& claim) {
  return std::max(3 * claim.beat_interval, std::min<Duration>(claim.owner_timeout, 2s));
}

std::string with_message(const entry::Finish& finish) {
  return finish.message.empty() ? "" : ": " + finish.message;
}

std::string next_save(const RunState& run, const Heartbeat& beat) {
  if (beat.saving_step) return fmt::format("step {} is being saved", *beat.saving_step);
  std::vector<std::string> due;
  if (beat.next_save_step) due.push_back(fmt::format("at step {}", *beat.next_save_step));
  if (beat.next_save_in) due.push_back("in " + format_duration(*beat.next_save_in));
  if (due.empty()) return "no save is scheduled: the job saves when it chooses to, and at its end";
  return fmt::format("the {} save is due {}", run.published_count == 0 ? "first" : "next",
                     join(due, " or "));
}

std::string describe_stall(const RunStatus::Stall& stall) {
  const std::string& diagnosis = stall.found.diagnosis;
  return fmt::format("the job is stalled at step {}: no step has ended for {}, since {}{}{}",
                     stall.step, format_duration(stall.length), format_time(stall.since_unix_ms),
                     diagnosis.empty() ? "" : "; ", diagnosis);
}

void explain_absence(RunView& view, RunStatus& status) {
  try {
    view.with_log([&](RunLog& log) { require_no_orphans(*view.store(), log, view.env()); });
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDamaged) throw;
    status.state = State::kDamaged;
    status.explanation = error.what();
    return;
  }
  NearbyRuns nearby = find_nearby_runs(view);
  status.explanation = "there is no run at " + view.store()->url("");
  if (!nearby.around.empty()) {
    status.explanation += "; it lies inside the run " + nearby.around + ", so give that location";
    status.nearby_runs = {nearby.around};
  } else if (!nearby.others.empty()) {
    status.explanation += "; runs nearby: " + join(nearby.others, ", ");
    status.nearby_runs = std::move(nearby.others);
  } else {
    status.explanation += ", and none nearby; check the location, or start the training job";
  }
}

void add_pace(const Heartbeat& beat, RunStatus& status) {
  status.ranks = beat.ranks;
  if (beat.saving_step) status.saving = {*beat.saving_step, beat.save_age, beat.save_waiting_for};
  status.stall = beat.stall;
  if (beat.stall) return;
  if (!beat.ranks.empty() && beat.ranks.front().step_time > Duration::zero()) {
    status.steps_per_second = 1 / to_seconds(*beat.ranks.front().step_time);
  }
  if (beat.step_time && beat.steps >= beat.step && beat.steps > 0) {
    const double left = to_seconds(*beat.step_time) * static_cast<double>(beat.steps - beat.step);
    status.time_left = from_seconds(std::min(left, to_seconds(std::chrono::years(100))));
  }
}

void count_checkpoints(const RunView& view, const RunState& run, RunStatus& status) {
  const Store& store = *view.store();
  const CheckpointRecord* best = run.best();
  const CheckpointRecord* latest = run.latest();
  if (best != nullptr) status.best = info_of(store, *best, best);
  if (latest != nullptr) status.latest = info_of(store, *latest, best);
  status.checkpoints = std::ranges::count_if(
      run.checkpoints, [](const CheckpointRecord& record) { return record.passed_over.empty(); });
  for (const auto& [name, latest_only] : run.awaited()) {
    RunStatus::Evaluator evaluator{.name = name};
    for (const CheckpointRecord& record : run.checkpoints) {
      const bool wanted = latest_only ? &record == latest : record.passed_over.empty();
      if (record.score_by(name) != nullptr) {
        if (record.passed_over.empty()) evaluator.scored_step = record.published.id.step;
      } else if (wanted && ++evaluator.unscored == 1) {
        evaluator.lag = time_between(record.unix_ms, view.env().clock->unix_ms());
      }
    }
    status.evaluators.push_back(std::move(evaluator));
  }
}

}  // namespace

void StatusWatch::look(RunView& view) {
  std::optional<entry::Process> process;
  view.with_log([&](const RunLog& log) {
    const RunState& run = log.state();
    if (!run.claim || run.finish) return;
    if (run.claim->owner != owner_) *this = StatusWatch();
    owner_ = run.claim->owner;
    process = run.claim->process;
  });
  if (!process) return;
  change_lag_ = view.store()->change_lag();
  const Instant began = view.env().clock->now();
  std::optional<Heartbeat> beat = read_heartbeat(*view.store(), owner_);
  counter_.observe(beat ? std::optional(beat->counter) : std::nullopt, began,
                   view.env().clock->now());
  if (beat) heartbeat_ = std::move(beat);

  // One look late, so that a `finish` which the process logged just before it ended is read first.
  process_ended_ = seen_ended_;
  seen_ended_ = is_neighbour(*process, view.process()) && process_has_ended(*process);
}

std::optional<State> StatusWatch::state(RunView& view) const {
  return view.with_log([&](const RunLog& log) { return classify(log); });
}

std::optional<State> StatusWatch::classify(const RunLog& log) const {
  const RunState& run = log.state();
  if (log.damage()) return State::kDamaged;
  if (!run.claim) return State::kAbsent;
  if (run.finish) {
    using Outcome = entry::Finish::Outcome;
    if (run.finish->outcome == Outcome::kCompleted) return State::kCompleted;
    return run.finish->outcome == Outcome::kStopped ? State::kStopped : State::kFailed;
  }
  if (run.claim->owner != owner_) return std::nullopt;
  if (process_ended_ ||
      counter_.stood_still(silence_after(*run.claim) + change_lag_, Duration::zero())) {
    return State::kOwnerSilent;
  }
  if (!counter_.has_moved()) return std::nullopt;
  if (heartbeat_->stall) return State::kStalled;
  if (heartbeat_->save_failures > 0) return State::kSavesFailing;
  if (!heartbeat_->save_waiting_for.empty() && heartbeat_->save_age >= kSlowSave) {
    return State::kSaveWaiting;
  }
  return heartbeat_->training ? State::kTraining : State::kStarting;
}

std::string StatusWatch::words(State state, const RunLog& log) const {
  const RunState& run = log.state();
  if (run.is_copy() && (state == State::kStarting || state == State::kOwnerSilent)) {
    return fmt::format("the copy from {} ({}) {}", run.claim->copy_of, run.claim->process.str(),
                       state == State::kStarting
                           ? "is under way"
                           : "was cut short; run `stepwell cp` again to carry on");
  }
  const Heartbeat beat = heartbeat_.value_or(Heartbeat{});
  switch (state) {
    case State::kAbsent:
      return {};
    case State::kDamaged:
      return log.damage()->what();
    case State::kStarting:
      return fmt::format("the job ({}) is starting up", run.claim->process.str());
    case State::kTraining:
      return fmt::format("training is at step {}{} and {}", beat.step,
                         beat.steps > 0 ? fmt::format(" of {}", beat.steps) : "",
                         next_save(run, beat));
    case State::kStalled:
      return describe_stall(*beat.stall);
    case State::kSaveWaiting:
      return fmt::format("a save is waiting for {}: that of step {}, begun {} ago",
                         beat.save_waiting_for, beat.saving_step.value_or(beat.step),
                         format_duration(beat.save_age));
    case State::kSavesFailing:
      return fmt::format("saves are failing ({} in a row; training is at step {}) because of: {}",
                         beat.save_failures, beat.step, beat.save_error);
    case State::kOwnerSilent:
      return fmt::format(
          "the owner has been silent since {}: {} {}; start the job again to resume",
          heartbeat_ ? fmt::format("{}, at step {}", format_time(beat.unix_ms), beat.step)
                     : "it claimed the run",
          run.claim->process.str(),
          process_ended_ ? "is gone" : "has died, is frozen or cannot write to the run");
    case State::kCompleted:
      return fmt::format("training completed at step {}", run.finish->step);
    case State::kStopped:
      return fmt::format("the job stopped at step {}{}; start it again to resume", run.finish->step,
                         with_message(*run.finish));
    case State::kFailed:
      return fmt::format("the job failed at step {}{}", run.finish->step,
                         with_message(*run.finish));
  }
  return {};
}

RunStatus StatusWatch::explain(RunView& view) const {
  RunStatus status;
  view.with_log([&](const RunLog& log) {
    const RunState& run = log.state();
    status.state = classify(log).value_or(State::kStarting);
    status.explanation = words(status.state, log);
    if (!run.claim) return;
    status.owner = run.claim->process.str();
    if (run.finish) {
      status.step = run.finish->step;
      if (status.state == State::kFailed) status.last_error = run.finish->message;
    } else if (run.claim->owner == owner_ && heartbeat_ && heartbeat_->training) {
      status.step = heartbeat_->step;
      // A save that is due by time has no step yet, and may come long before the last one.
      const bool known = status.state != State::kOwnerSilent && !heartbeat_->next_save_in;
      if (known) status.next_save_step = heartbeat_->next_save_step;
      if (heartbeat_->steps > 0) status.steps = heartbeat_->steps;
      if (heartbeat_->save_failures > 0)
        status.last_error = "a save failed: " + heartbeat_->save_error;
      status.metrics = heartbeat_->metrics;
      if (status.state != State::kOwnerSilent) add_pace(*heartbeat_, status);
    }
    count_checkpoints(view, run, status);
  });
  if (status.state == State::kAbsent) explain_absence(view, status);
  return status;
}

bool has_live_owner(State state) {
  return state == State::kStarting || state == State::kTraining || state == State::kSaveWaiting ||
         state == State::kSavesFailing || state == State::kStalled;
}

RunStatus run_status(RunView& view) {
  // Reached only if one owner follows another faster than their beats.
  const Instant deadline = view.env().clock->now() + 1min + view.store()->change_lag();
  StatusWatch watch;
  while (true) {
    view.with_log([](RunLog& log) { log.refresh(); });
    watch.look(view);
    if (watch.state(view) || view.env().clock->now() >= deadline) return watch.explain(view);
    view.env().clock->sleep(view.poll_interval());
  }
}

}  // namespace stepwell
