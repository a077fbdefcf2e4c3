#include "tools/sweep/dispatcher.h"

namespace stepwell::sweep {
namespace {

// The command of a sweep that was killed gets TERM, and KILL two seconds later (see Child).
constexpr Duration kOrphanLife = std::chrono::seconds(3);

}  // namespace

Dispatcher::Dispatcher(std::vector<TrialOrder> trials, bool leave_held)
    : trials_(std::move(trials)), leave_held_(leave_held) {
  for (const TrialOrder& trial : trials_) fresh_.push_back(trial.index);
  tally_.trials = static_cast<int>(trials_.size());
}

std::optional<TrialOrder> Dispatcher::next(Instant now) {
  if (stopping_) return std::nullopt;
  int index = 0;
  if (!fresh_.empty()) {
    index = fresh_.front();
    fresh_.pop_front();
  } else if (!held_.empty() && held_.begin()->first <= now) {
    index = held_.extract(held_.begin()).mapped();
  } else {
    return std::nullopt;
  }
  out_[index] = now;
  return trials_.at(index);
}

void Dispatcher::take(const TrialReport& report, Instant now) {
  using Kind = TrialReport::Kind;
  const auto asked = out_.extract(report.index);
  if (asked.empty()) return;
  if (report.kind == Kind::kCompleted) ++tally_.completed;
  if (report.kind == Kind::kSkipped) ++tally_.skipped;
  if (report.kind == Kind::kFailed || report.kind == Kind::kUnrecorded) ++tally_.failed;
  if (report.kind == Kind::kHeld) watch(report, asked.mapped(), now);
}

void Dispatcher::watch(const TrialReport& report, Instant asked, Instant now) {
  const TrialHolder& holder = report.holder;
  HolderWatch& watch = watches_[report.index];
  if (watch.record != holder.record) watch = {holder.record};
  watch.counter.observe(holder.counter, asked, now);
  if (holder.dead && !watch.seen_dead) watch.seen_dead = now;

  TrialOrder& trial = trials_.at(report.index);
  trial.was_held = true;
  if ((watch.seen_dead && now - *watch.seen_dead >= kOrphanLife) ||
      watch.counter.stood_still(holder.timeout, holder.absence_lag)) {
    trial.displaces = holder.record;
    fresh_.push_front(report.index);
  } else if (leave_held_ && !holder.dead && watch.counter.has_moved()) {
    ++tally_.elsewhere;
  } else {
    held_.emplace(now + holder.look_again, report.index);
  }
}

void Dispatcher::give_back(int index) {
  if (out_.erase(index) > 0) fresh_.push_front(index);
}

bool Dispatcher::done() const {
  return out_.empty() && (stopping_ || (fresh_.empty() && held_.empty()));
}

}  // namespace stepwell::sweep
