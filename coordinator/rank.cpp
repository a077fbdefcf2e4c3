#include "coordinator/rank.h"

#include "base/error.h"
#include "base/overloaded.h"

namespace stepwell {

std::optional<ToMaster> Rank::receive(ToRank message) {
  std::optional<ToMaster> reply;
  if (ended_) return reply;
  const Overloaded handle{
      [&](to_rank::RoundAnswer& answer) {
        // No round completes without this rank's part, which follows the last answer.
        STEPWELL_CHECK(!round_answer_);
        round_answer_ = std::move(answer.payload);
      },
      [&](to_rank::SaveVerdict& verdict) {
        STEPWELL_CHECK(verdict.number == settled_ + std::ssize(verdicts_) + 1);
        // Nothing is published without this rank's shards.
        STEPWELL_CHECK(verdict.problem || (verdict.number == save_.number && !writing_));
        verdicts_.push_back(std::move(verdict));
        take_verdict();
      },
      [&](to_rank::ReplicaQuestion& question) {
        to_master::ReplicaHashes& hashes = replica_hashes_[question.group];
        hashes.number = question.number;
        reply = hashes;
      },
      [&](to_rank::Proposal& /*proposal*/) {
        reply = gate_.promise(progress.step, pace.recent_step);
      },
      [&](to_rank::Decision& decision) { gate_.decided(std::move(decision)); },
      [&](to_rank::Failing& failing) { failure_ = std::move(failing.problem); },
      [&](to_rank::End& /*end*/) { ended_ = true; },
      [](auto& /*for the driver*/) {}};
  std::visit(handle, message);
  return reply;
}

std::optional<std::string> Rank::take_round_answer() {
  return std::exchange(round_answer_, std::nullopt);
}

void Rank::begin_training(Start start, std::int64_t save_every) {
  STEPWELL_CHECK(start_.owner.empty() && !start.owner.empty());
  start_ = std::move(start);
  save_every_ = save_every;
  writer_ = start_.first_writer;
  published_step_ = start_.resumed_step;
  progress.step = start_.step.value_or(published_step_.value_or(0));
}

std::optional<Rank::Arrival> Rank::arrive(std::int64_t step, Duration took) {
  STEPWELL_CHECK(!start_.owner.empty() && step > progress.step);
  if (gate_.must_wait(step)) return std::nullopt;
  progress.step = step;
  ++progress.changes;
  pace.recent_step = took;
  Arrival arrival{save_every_ > 0 && step % save_every_ == 0, gate_.pass(step)};
  for (const to_rank::Decision& decision : arrival.decisions) {
    stopping_ = stopping_ || decision.stop;
    arrival.save = arrival.save || decision.save_number == save_.number + 1;
  }
  return arrival;
}

Rank::Save Rank::begin_save() {
  const std::int64_t step = progress.step;
  STEPWELL_CHECK(!start_.owner.empty() && !saving() && published_step_ < step);
  save_ = {save_.number + 1,
           {step, start_.owner, step == save_.id.step ? save_.id.attempt + 1 : 1}};
  ++progress.meetings;
  Save save{save_, writer_, settled_ > 0 && !save_problem_, writing_.has_value()};
  if (!writing_) writing_ = save_.number;
  take_verdict();
  return save;
}

void Rank::shards_written(std::int64_t number, ReplicaHashesByGroup hashes) {
  STEPWELL_CHECK(writing_ == number);
  writing_.reset();
  replica_hashes_ = std::move(hashes);
}

std::optional<std::int64_t> Rank::saving() const {
  return settled_ < save_.number ? std::optional(save_.id.step) : std::nullopt;
}

std::optional<Problem> Rank::last_save_failed() {
  constexpr int kTries = 3;
  STEPWELL_CHECK(!saving() && save_problem_);
  if (++last_save_failures_ < kTries) return std::nullopt;
  return Problem{ErrorCode::kFailed,
                 fmt::format("the last save failed {} times; earlier checkpoints are intact. The "
                             "last time, {}",
                             kTries, save_problem_->message)};
}

void Rank::take_verdict() {
  if (!saving() || verdicts_.empty()) return;
  to_rank::SaveVerdict& verdict = verdicts_.front();
  STEPWELL_CHECK(verdict.number == save_.number);
  settled_ = verdict.number;
  writer_ = verdict.next_writer;
  save_problem_ = std::move(verdict.problem);
  if (!save_problem_) published_step_ = save_.id.step;
  verdicts_.pop_front();
}

}  // namespace stepwell
