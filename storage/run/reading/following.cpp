#include "storage/run/reading/following.h"

#include <algorithm>

#include "base/error.h"

namespace stepwell {
namespace {

using namespace std::chrono_literals;
using State = RunStatus::State;

constexpr Duration kDefaultTimeout = 1h;
constexpr Duration kFirstReminder = 30s;
constexpr Duration kLongestQuiet = 10min;
constexpr Duration kListEvery = 1min;
constexpr int kPollsPerConfirmation = 10;
constexpr std::size_t kPinnedAhead = 4;

}  // namespace

Following::Following(std::shared_ptr<RunView> view, FollowOptions options)
    : view_(std::move(view)), options_(std::move(options)) {
  if (options_.timeout && *options_.timeout < Duration::zero()) {
    throw Error(ErrorCode::kInvalid, "a follower's timeout cannot be negative");
  }
  read_log();
  next_confirmation_ = view_->env().clock->now() + kPollsPerConfirmation * view_->poll_interval();
  next_listing_ = view_->env().clock->now() + kListEvery;
}

std::optional<Checkpoint> Following::next() {
  const Clock& clock = *view_->env().clock;
  const Duration limit = options_.timeout.value_or(kDefaultTimeout);
  Instant since = clock.now();
  say_every_ = kFirstReminder;
  say_again_ = since + say_every_;
  while (true) {
    read_log();
    if (std::optional<Checkpoint> checkpoint = take_next()) {
      explain_end_ = false;
      return checkpoint;
    }
    look_around();
    // Pinning and listing read on, and a run's last checkpoint comes just before its end.
    if (view_->with_log([&](RunLog& log) { return log.state().sequence != seen_sequence_; })) {
      continue;
    }
    const std::optional<State> state = watch_.state(*view_);
    if (state == State::kCompleted && !options_.forever) {
      if (wait_for_peers(limit - (clock.now() - since))) continue;
      if (std::exchange(explain_end_, false)) say_nothing_was_left();
      return std::nullopt;
    }
    if (state == State::kDamaged) {
      // Said once, so that a caller which skips damaged checkpoints comes to an end.
      if (std::exchange(met_damaged_log_, true)) return std::nullopt;
      throw Error(ErrorCode::kDamaged, watch_.explain(*view_).explanation);
    }
    if (state) {
      if (!options_.timeout && (options_.forever || has_live_owner(*state))) since = clock.now();
      if (clock.now() - since >= limit) {
        throw make_error(ErrorCode::kNotFound, "no new checkpoint after waiting for {}: {}",
                         format_duration(limit), watch_.explain(*view_).explanation);
      }
      say_why(*state);
    }
    clock.sleep(view_->poll_interval());
  }
}

void Following::read_log() {
  view_->refresh();
  const bool exists = view_->with_log([](RunLog& log) { return log.state().claim.has_value(); });
  const Instant now = view_->env().clock->now();
  if (exists && !view_->name().empty() && now >= register_at_) {
    const bool done = view_->register_evaluator(options_.latest_only);
    register_at_ = done ? Instant::max() : now + kFirstReminder;
  }
  view_->with_log([&](const RunLog& log) {
    const RunState& state = log.state();
    if (state.sequence != seen_sequence_) enqueue_new(state);
    seen_sequence_ = state.sequence;
    seen_published_ = state.published_count;
  });
}

void Following::enqueue_new(const RunState& state) {
  if (options_.latest_only) {
    queue_.clear();
    const CheckpointRecord* latest = state.latest();
    if (latest != nullptr && !handed_out_.contains(latest->sequence)) {
      queue_[latest->sequence] = latest->published.id;
    }
    return;
  }
  for (auto waiting = passed_over_.begin(); waiting != passed_over_.end();) {
    const CheckpointRecord* record = state.find(waiting->second);
    const bool back = record != nullptr && record->passed_over.empty();
    if (back) queue_.insert(*waiting);
    waiting = back || record == nullptr ? passed_over_.erase(waiting) : std::next(waiting);
  }
  auto record =
      std::ranges::upper_bound(state.checkpoints, seen_sequence_, {}, &CheckpointRecord::sequence);
  if (seen_published_) {
    missed_ += state.published_count - *seen_published_ - (state.checkpoints.end() - record);
  }
  for (; record != state.checkpoints.end(); ++record) {
    if (record->score_by(view_->name()) != nullptr) continue;
    (record->passed_over.empty() ? queue_ : passed_over_)[record->sequence] = record->published.id;
  }
}

// Drops what is no longer wanted on its way, and passes by what a living peer has taken.
std::optional<Following::Wanted> Following::first_wanted(const RunState& state) {
  for (auto item = queue_.begin(); item != queue_.end();) {
    const auto& [sequence, id] = *item;
    const CheckpointRecord* record = state.find(id);
    if (record == nullptr) {
      if (!options_.latest_only) ++missed_;
    } else if (!record->passed_over.empty()) {
      passed_over_.insert(*item);
    } else if (record->score_by(view_->name()) == nullptr) {
      const entry::Pin* peer = state.taken_by(view_->name(), id);
      if (peer == nullptr) return Wanted{sequence, id, std::nullopt};
      if (peers_.has_lapsed(peer->pin)) return Wanted{sequence, id, *peer};
      ++item;
      continue;
    }
    item = queue_.erase(item);
  }
  return std::nullopt;
}

std::vector<entry::Pin> Following::pins_of_peers() {
  return view_->with_log([&](const RunLog& log) {
    std::vector<entry::Pin> pins;
    for (const auto& [token, pin] : log.state().pins) {
      if (pin.evaluator.empty() || pin.evaluator != view_->name()) continue;
      const CheckpointRecord* record = log.state().find(pin.id);
      if (record != nullptr && queue_.contains(record->sequence)) pins.push_back(pin);
    }
    return pins;
  });
}

// At the end of a run, a peer may yet die and leave its checkpoint to this follower.
bool Following::wait_for_peers(Duration left) {
  const std::vector<entry::Pin> pins = pins_of_peers();
  if (pins.empty()) return false;
  const entry::Pin& pin = pins.front();
  explain_end_ = false;
  if (left <= Duration::zero()) {
    view_->env().log.warn("leaving step {} to {}, which is still at it", pin.id.step, pin.reader);
    return false;
  }
  if (std::exchange(said_of_peers_, pin.pin) != pin.pin) {
    view_->env().log.info("waiting for {} to score step {}", pin.reader, pin.id.step);
  }
  view_->env().clock->sleep(view_->poll_interval());
  return true;
}

std::optional<Checkpoint> Following::take_next() {
  peers_.look(*view_, pins_of_peers());
  while (true) {
    const std::optional<Wanted> wanted =
        view_->with_log([&](const RunLog& log) { return first_wanted(log.state()); });
    std::erase_if(ahead_, [&](const auto& pinned) { return !queue_.contains(pinned.first); });
    say_missed();
    if (!wanted) return std::nullopt;

    const auto move_on = [&] {
      queue_.erase(wanted->sequence);
      if (options_.latest_only) handed_out_.insert(wanted->sequence);
    };
    try {
      std::optional<Lease> lease = lease_for(*wanted);
      if (!lease) continue;
      pin_ahead();
      Checkpoint checkpoint = open_checkpoint(view_, wanted->id, std::move(*lease));
      move_on();
      return checkpoint;
    } catch (const Error& error) {
      // After a failure of the store, the next call tries the same checkpoint again.
      if (error.code() == ErrorCode::kDamaged) move_on();
      if (error.code() != ErrorCode::kRetired) throw;
    }
  }
}

std::optional<Lease> Following::lease_for(const Wanted& wanted) {
  if (!view_->name().empty()) {
    std::optional<Lease> lease =
        view_->pin_to_score(wanted.id, wanted.lapsed ? wanted.lapsed->pin : "");
    if (lease && wanted.lapsed) {
      view_->env().log.info("taking step {} over from {}, which is gone or silent", wanted.id.step,
                            wanted.lapsed->reader);
    }
    return lease;
  }
  if (auto pinned = ahead_.extract(wanted.sequence)) {
    const std::string& token = pinned.mapped().token();
    if (view_->with_log([&](const RunLog& log) { return log.state().pins.contains(token); })) {
      return std::move(pinned.mapped());
    }
  }
  return view_->pin(wanted.id);
}

// Retention does not wait for a follower with no name, so it holds on to what comes next.
void Following::pin_ahead() {
  if (!view_->name().empty()) return;
  const bool retires =
      view_->with_log([](const RunLog& log) { return log.state().claim->keep.last != Keep::kAll; });
  auto next = std::next(queue_.begin());
  for (std::size_t count = 0; retires && count < kPinnedAhead && next != queue_.end();
       ++count, ++next) {
    try {
      if (!ahead_.contains(next->first)) ahead_[next->first] = view_->pin(next->second);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kRetired) throw;
    }
  }
}

// The second request of an idle poll: mostly the heartbeat, and now and then a check on the log.
void Following::look_around() {
  const Instant now = view_->env().clock->now();
  if (now >= next_confirmation_) {
    next_confirmation_ = now + kPollsPerConfirmation * view_->poll_interval();
    view_->with_log([](RunLog& log) { log.confirm_head(); });
    // After a long pause, what was last seen of the owner says nothing about now.
    if (now - last_look_ < 2 * view_->poll_interval()) return;
  } else if (now >= next_listing_) {
    next_listing_ = now + kListEvery;
    view_->with_log([](RunLog& log) { log.look_for_gap(); });
    return;
  }
  watch_.look(*view_);
  last_look_ = view_->env().clock->now();
}

void Following::say_missed() {
  const std::int64_t missed = std::exchange(missed_, 0);
  if (missed <= 0) return;
  view_->env().log.warn(
      "{} retired before this evaluator got to {}; {}",
      missed == 1 ? "1 checkpoint was" : fmt::format("{} checkpoints were", missed),
      missed == 1 ? "it" : "them",
      view_->name().empty() ? "retention waits only for an evaluator that has a name"
                            : "retention waits for at most keep.unscored of them");
}

void Following::say_nothing_was_left() {
  const RunStatus status = watch_.explain(*view_);
  const bool scored = status.latest && view_->with_log([&](const RunLog& log) {
    return log.state().latest()->score_by(view_->name()) != nullptr;
  });
  view_->env().log.info(
      "nothing to read: {}{}", status.explanation,
      scored ? fmt::format(", and '{}' has scored it already; `stepwell ls` shows the scores, and "
                           "an evaluator with another name starts over",
                           view_->name())
             : "");
}

void Following::say_why(State state) {
  const Instant now = view_->env().clock->now();
  if (state == said_ && now < say_again_) return;
  say_every_ = state == said_ ? std::min(2 * say_every_, kLongestQuiet) : kFirstReminder;
  say_again_ = now + say_every_;
  said_ = state;
  view_->env().log.info("waiting for a checkpoint: {}", watch_.explain(*view_).explanation);
}

}  // namespace stepwell
