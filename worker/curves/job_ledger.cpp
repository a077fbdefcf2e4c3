#include "worker/curves/job_ledger.h"

#include <algorithm>

namespace stepwell {

using Cause = Ledger::Cause;

JobLedger::JobLedger(int ranks, Duration rank_timeout, Instant now)
    : ranks_(ranks), rank_timeout_(rank_timeout), counted_to_(now) {}

void JobLedger::advance(Instant now) {
  const Duration elapsed = std::max(now - counted_to_, Duration::zero());
  counted_to_ += elapsed;
  const bool stood_still = stall_ || (phase_ == Cause::kTraining && elapsed >= rank_timeout_);
  const Cause cause = stood_still ? Cause::kStalls : paused_at_ ? Cause::kSavePauses : phase_;
  ledger_[cause] += Spent::by(ranks_, elapsed);
  if (stall_) stall_->length += elapsed;
  if (stood_still) calm_since_ = counted_to_;
  if (saving_ && !stood_still) ledger_.in_flight += elapsed;
}

void JobLedger::begin_restoring(Instant now) {
  advance(now);
  phase_ = Cause::kRestoring;
}

void JobLedger::begin_training(std::int64_t step, Instant now) {
  advance(now);
  phase_ = Cause::kTraining;
  step_ = step;
  stepped_at_ = calm_since_ = now;
  ledger_.mark(step);
}

void JobLedger::begin_pause(Instant now) {
  advance(now);
  paused_at_ = now;
}

void JobLedger::end_pause(Instant now, bool for_memory) {
  advance(now);
  if (for_memory) paused_for_memory_ += now - paused_at_.value_or(now);
  paused_at_.reset();
  calm_since_ = now;
}

void JobLedger::save_begun(std::int64_t step) {
  ++ledger_.saves;
  ledger_.mark(step);
}

void JobLedger::observe(Tick tick, Instant now) {
  advance(now);
  saving_ = tick.saving;
  if (tick.step > step_) stepped_at_ = now;
  step_ = std::max(step_, tick.step);
  if (blamed_) return;
  if (stall_ && (!tick.stall || tick.stall->step != stall_->step)) end_stall();
  if (stall_ && tick.stall) {
    stall_->found = std::move(tick.stall->found);
  } else if (tick.stall) {
    begin_stall(std::move(*tick.stall), now);
  }
  if (tick.slowness) count_slowness(std::move(*tick.slowness));
}

// The time before a stall is noticed has been counted as something else.
void JobLedger::begin_stall(RunStatus::Stall stall, Instant now) {
  const Duration unnoticed = std::min(stall.length, now - calm_since_);
  stall.since_unix_ms += (stall.length - unnoticed) / std::chrono::milliseconds(1);
  stall.length = unnoticed;
  const Duration paused = paused_at_ ? std::min(now - *paused_at_, unnoticed) : Duration::zero();
  const Spent from_pause = Spent::by(ranks_, std::min(paused, ledger_[Cause::kSavePauses].time));
  ledger_[Cause::kSavePauses] -= from_pause;
  ledger_[Cause::kStalls] += from_pause;
  ledger_.reclassify(Cause::kStalls, unnoticed - paused, unnoticed - paused);
  stall_ = std::move(stall);
}

void JobLedger::end_stall() {
  if (!stall_) return;
  ledger_.charge(stall_->found.hosts, Spent::by(ranks_, stall_->length));
  for (const std::string& host : stall_->found.hosts) ++ledger_.hosts[host].stalls;
  past_stalls_.push_back(std::move(*stall_));
  stall_.reset();
  if (past_stalls_.size() > kMaxStallsInRecord) past_stalls_.erase(past_stalls_.begin());
}

void JobLedger::count_slowness(SlowRanks::Verdict verdict) {
  slow_ = std::move(verdict.slow);
  if (slow_.empty()) return;
  const Spent share = ledger_.reclassify(Cause::kSlowRanks, verdict.lost, verdict.span)
                          .scaled(1 / static_cast<double>(slow_.size()));
  for (const RunStatus::Slow& slow : slow_) {
    Ledger::Host& host = ledger_.hosts[slow.host];
    host.cost += share;
    host.slow += share.time;
  }
}

void JobLedger::fail(std::vector<std::string> hosts, std::optional<RunStatus::Stall> silence,
                     Instant now) {
  advance(now);
  blamed_ = std::move(hosts);
  if (stall_ || !silence || phase_ != Cause::kTraining) return;
  // Ranks that share no collective with the silent one may have trained on.
  calm_since_ = std::max(calm_since_, stepped_at_);
  if (now - calm_since_ > silence->length / 2) begin_stall(std::move(*silence), now);
}

void JobLedger::describe(Instant now, JobRecord& record) const {
  JobLedger ended = *this;
  ended.advance(now);
  ended.end_stall();
  ended.ledger_.pausing =
      std::max(ended.ledger_[Cause::kSavePauses].time - paused_for_memory_, Duration::zero());
  if (phase_ == Cause::kTraining) ended.ledger_.mark(std::max(step_, record.job.last_step));
  record.ledger = std::move(ended.ledger_);
  record.stalls = std::move(ended.past_stalls_);
  record.slow = slow_;
  record.blamed = blamed_.value_or(stall_ ? stall_->found.hosts : std::vector<std::string>{});
}

}  // namespace stepwell
