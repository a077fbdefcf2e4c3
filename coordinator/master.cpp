#include "coordinator/master.h"

#include "base/error.h"

namespace stepwell {

Master::Master(const MasterOptions& options, Instant now)
    : options_(options),
      awake_(PulseTimes(options.timeouts.rank, options.ranks)),
      began_(now),
      now_(awake_.at(now)),
      members_(options.ranks, options.timeouts, now_),
      stalls_(options.timeouts, members_, out_, now_),
      round_(static_cast<std::size_t>(options.ranks)) {}

void Master::joined(int rank, std::string host, Instant now) {
  now_ = awake_.at(now);
  members_.joined(rank, std::move(host), now_);
  if (phase_ == Phase::kRunning || failure_.message.empty()) return;
  out_.emplace_back(action::Send{rank, to_rank::Failing{failure_}});
}

void Master::left(int rank, const std::string& reason, Instant now) {
  fail(members_.died(rank, reason), now);
}

void Master::observe_link(int rank, bool receiving, bool host_answers, Instant now) {
  now_ = awake_.at(now);
  if (receiving) members_.heard(rank, now_);
  members_.set_host_answers(rank, host_answers);
}

void Master::receive(int rank, ToMaster message, Instant now) {
  if (phase_ == Phase::kOver) return;
  now_ = awake_.at(now);
  members_.heard(rank, now_);
  std::visit([&](auto& alternative) { on(rank, std::move(alternative)); }, message);
  advance();
}

void Master::begin_training(TrainingSetup setup, Instant now) {
  now_ = awake_.at(now);
  STEPWELL_CHECK(!saves_);
  saves_ =
      std::make_unique<Saves>(Saves::Setup{options_.checkpoint, options_.timeouts,
                                           Election(std::move(setup.writers), setup.writer_turn)},
                              members_, out_, now_ - setup.since_save);
  stalls_.begin_training(now_);
  schedule_snapshot();
  if (options_.lanes_to_balance > 0 && options_.ranks > 1) {
    balancer_.emplace(options_.lanes_to_balance, options_.ranks, now_);
  }
}

void Master::abandoned(std::int64_t number, std::optional<int> writer, Instant now) {
  if (phase_ == Phase::kOver) return;
  now_ = awake_.at(now);
  saves_->abandoned(number, writer, now_);
  advance();
}

void Master::fail(Problem problem, Instant now) {
  now_ = awake_.at(now);
  begin_failing(std::move(problem), false);
  advance();
}

bool Master::complete() {
  if (phase_ != Phase::kRunning) return false;
  phase_ = Phase::kOver;
  out_.emplace_back(action::Broadcast{to_rank::End{}});
  return true;
}

void Master::tick(Instant now) {
  now_ = awake_.at(now);
  out_.emplace_back(action::Broadcast{to_rank::Pulse{}});
  if (phase_ == Phase::kOver) return;
  if (auto problem = members_.check_finished_early()) {
    const bool let_save_finish = saves_ && saves_->has_snapshot_of(problem->culprits.front());
    begin_failing(std::move(*problem), let_save_finish);
  }
  if (auto problem = members_.check_presence(now_)) begin_failing(std::move(*problem), false);
  if (phase_ == Phase::kRunning) stalls_.tick(now_);
  if (saves_) saves_->tick(now_);
  if (balancer_ && !move_) move_ = balancer_->review(members_.roster(), now_);
  // The limit runs on while the job is suspended, so this is not awake time.
  if (saves_ && options_.time_limit &&
      now - began_ + 2 * (saves_->longest() + recent_step_) >= *options_.time_limit) {
    want_stop("the time limit is near");
  }
  advance();
}

std::optional<SaveStatus> Master::save_status() const {
  if (!saves_) return std::nullopt;
  return saves_->status(now_);
}

void Master::on(int rank, to_master::Beat message) {
  stalls_.observe(rank, message, now_);
  members_.progressed(rank, std::move(message.progress), now_);
  if (balancer_) balancer_->observe(rank, message.pace);
  if (rank == 0) recent_step_ = message.pace.recent_step;
}

void Master::on(int rank, to_master::RoundPart message) {
  round_[static_cast<std::size_t>(rank)] = std::move(message.payload);
  if (++round_parts_ < options_.ranks || phase_ != Phase::kRunning) return;
  round_parts_ = 0;
  out_.emplace_back(
      action::RoundComplete{std::exchange(round_, std::vector<std::string>(round_.size()))});
}

void Master::on(int /*rank*/, to_master::Promise message) {
  if (!ballot_) return;
  ballot_->step = std::max(ballot_->step, message.step.value_or(0));
  ballot_->rank_has_ended = ballot_->rank_has_ended || !message.step;
  if (++ballot_->promises == options_.ranks) decide();
}

void Master::on(int rank, const to_master::StopRequest& message) {
  want_stop(fmt::format("{} {}", members_.roster().name(rank), message.reason));
}

void Master::on(int rank, to_master::Failure message) {
  std::erase_if(message.problem.culprits,
                [&](int culprit) { return culprit < 0 || culprit >= options_.ranks; });
  if (phase_ == Phase::kRunning) stalls_.pass_blame_on(message.problem, rank, now_);
  // An exception in one rank's own code is no reason to lose a snapshot that it has already taken.
  begin_failing(std::move(message.problem), saves_ && saves_->has_snapshot_of(rank));
}

void Master::on(int rank, to_master::Inspection message) {
  if (phase_ == Phase::kRunning) stalls_.receive(rank, std::move(message), now_);
}

void Master::on(int rank, const to_master::SaveBegun& message) {
  if (saves_) saves_->receive(rank, message, now_);
}

void Master::on(int rank, to_master::ShardsWritten message) {
  if (saves_) saves_->receive(rank, std::move(message), now_);
}

void Master::on(int rank, const to_master::ReplicaHashes& message) {
  if (saves_) saves_->receive(rank, message, now_);
}

void Master::on(int rank, const to_master::PublishResult& message) {
  if (saves_) saves_->receive(rank, message, now_);
}

void Master::begin_failing(Problem problem, bool let_save_finish) {
  if (phase_ == Phase::kDraining && !let_save_finish) drain_deadline_ = now_;
  if (phase_ != Phase::kRunning) return;
  phase_ = Phase::kDraining;
  failure_ = std::move(problem);
  drain_deadline_ = let_save_finish ? now_ + options_.timeouts.rank / 2 : now_;
  out_.emplace_back(action::Fail{failure_});
  out_.emplace_back(action::Broadcast{to_rank::Failing{failure_}});
}

void Master::want_stop(const std::string& reason) {
  if (stop_ != Stop::kNo || loop_has_ended_ || phase_ != Phase::kRunning) return;
  stop_ = Stop::kWanted;
  out_.emplace_back(action::Log{LogLevel::kInfo, reason + "; saving and stopping"});
  stalls_.stop_requested();
}

void Master::decide() {
  STEPWELL_CHECK(saves_ && stop_ != Stop::kAgreed);
  // Decisions take effect in the order made.
  decided_step_ = std::max(decided_step_, ballot_->step);
  to_rank::Decision decision{.step = decided_step_};
  loop_has_ended_ = ballot_->rank_has_ended;
  ballot_.reset();
  schedule_snapshot();
  if (!loop_has_ended_) {
    decision.stop = stop_ == Stop::kWanted;
    if (decision.stop) stop_ = Stop::kAgreed;
    if (saves_->due(now_)) decision.save_number = saves_->schedule();
    if (move_) {
      out_.emplace_back(action::Log{
          LogLevel::kInfo, fmt::format("{} (from step {})", move_->description, decision.step)});
      decision.split = std::exchange(move_, std::nullopt)->split;
    }
  }
  out_.emplace_back(action::Broadcast{std::move(decision)});
}

// Ranks that snapshot into memory by time do so at every decision.
void Master::schedule_snapshot() {
  const Duration interval = options_.checkpoint.in_memory_time;
  if (interval > Duration::zero()) snapshot_due_ = now_ + interval;
}

void Master::advance() {
  if (phase_ == Phase::kRunning && stalls_.verdict()) begin_failing(*stalls_.verdict(), false);
  if (saves_ && saves_->fatal()) begin_failing(*saves_->fatal(), false);
  if (phase_ == Phase::kDraining && (now_ >= drain_deadline_ || saves_->idle())) {
    phase_ = Phase::kOver;
    out_.emplace_back(action::Close{failure_});
  }
  const bool can_propose =
      phase_ == Phase::kRunning && saves_ && !ballot_ && !loop_has_ended_ && stop_ != Stop::kAgreed;
  if (can_propose &&
      (stop_ == Stop::kWanted || move_ || saves_->due(now_) || now_ >= snapshot_due_)) {
    ballot_ = Ballot{};
    out_.emplace_back(action::Broadcast{to_rank::Proposal{}});
  }
}

}  // namespace stepwell
