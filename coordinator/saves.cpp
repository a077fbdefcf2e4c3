#include "coordinator/saves.h"

#include "base/error.h"

namespace stepwell {
namespace {

constexpr Duration kReminderInterval = std::chrono::seconds(60);
constexpr int kMaxDoublings = 6;

}  // namespace

Saves::Saves(Setup setup, const Membership& members, Actions& out, Instant now)
    : setup_(std::move(setup)), members_(members), out_(out) {
  if (setup_.options.every_time > Duration::zero()) due_at_ = now + setup_.options.every_time;
}

bool Saves::in_flight(std::int64_t number) const { return commit_ && commit_->number() == number; }

void Saves::receive(int rank, const to_master::SaveBegun& message, Instant now) {
  // A rank begins a save only after the verdict on the one before.
  if (!commit_ && message.number == last_number_ + 1) {
    last_number_ = message.number;
    commit_ =
        std::make_unique<Commit>(Commit::Context{members_, setup_.election, setup_.timeouts, out_},
                                 message.number, message.id, now);
    next_reminder_ = now + kReminderInterval;
    due_at_.reset();
    if (setup_.options.every_time > Duration::zero()) due_at_ = now + setup_.options.every_time;
  }
  if (in_flight(message.number)) commit_->begun(rank, message.id);
  conclude(now);
}

void Saves::receive(int rank, to_master::ShardsWritten message, Instant now) {
  if (in_flight(message.number)) commit_->written(rank, std::move(message), now);
  conclude(now);
}

void Saves::receive(int rank, const to_master::ReplicaHashes& message, Instant now) {
  if (in_flight(message.number)) commit_->replica_hashes(rank, message, now);
}

void Saves::receive(int rank, const to_master::PublishResult& message, Instant now) {
  setup_.election.answered(rank);
  if (in_flight(message.number)) commit_->publish_result(rank, message, now);
  conclude(now);
}

void Saves::abandoned(std::int64_t number, std::optional<int> writer, Instant now) {
  if (in_flight(number)) commit_->abandoned(writer);
  conclude(now);
}

void Saves::tick(Instant now) {
  if (!commit_) return;
  const std::int64_t step = commit_->id().step;
  if (due_at_ && now >= *due_at_) {
    log(LogLevel::kWarning,
        fmt::format("skipped a save that was due by time: step {} is still being saved", step));
    due_at_ = now + setup_.options.every_time;
  }
  if (now >= next_reminder_) {
    log(LogLevel::kInfo, fmt::format("the save of step {} is waiting for {} after {}", step,
                                     members_.roster().name(commit_->awaited_ranks()),
                                     format_duration(now - commit_->began_at())));
    next_reminder_ = now + kReminderInterval;
  }
  commit_->tick(now);
  conclude(now);
}

bool Saves::due(Instant now) const { return !commit_ && due_at_ && now >= *due_at_; }

std::int64_t Saves::schedule() {
  STEPWELL_CHECK(!commit_);
  due_at_.reset();
  return last_number_ + 1;
}

SaveStatus Saves::status(Instant now) const {
  SaveStatus status{.failures = failures_, .error = error_};
  if (due_at_) status.next_in = std::max(*due_at_ - now, Duration::zero());
  if (commit_) {
    status.saving_step = commit_->id().step;
    status.waiting_for = members_.roster().name(commit_->awaited_ranks());
    status.age = now - commit_->began_at();
  }
  return status;
}

void Saves::conclude(Instant now) {
  if (!commit_ || commit_->result() == nullptr) return;
  const Commit::Result& result = *commit_->result();
  setup_.election.next_turn();
  to_rank::SaveVerdict verdict{commit_->number(), setup_.election.favourite(), std::nullopt};
  if (result.problem) {
    verdict.problem = note_failure(result, now);
  } else {
    const Duration took = now - commit_->began_at();
    longest_ = std::max(longest_, took);
    failures_ = 0;
    error_.clear();
    log(LogLevel::kInfo,
        fmt::format("published step {} as {} ({}in {}, writer rank {})", commit_->id().step,
                    commit_->id().str(), result.bytes > 0 ? format_bytes(result.bytes) + " " : "",
                    format_duration(took), result.writer));
  }
  out_.emplace_back(action::Settled{commit_->id(), !result.problem});
  // After a fatal one the ranks get the job's failure instead, and must not start another save.
  if (!fatal_) out_.emplace_back(action::Broadcast{std::move(verdict)});
  commit_.reset();
}

Problem Saves::note_failure(const Commit::Result& result, Instant now) {
  ++failures_;
  error_ = result.problem->message;
  Problem problem = *result.problem;
  if (problem.code != ErrorCode::kMismatch) {
    problem.message = fmt::format("step {} was not saved: {}", commit_->id().step, error_);
  }
  if (result.fatal) {
    fatal_ = problem;
  } else if (failures_ >= setup_.options.max_failures) {
    fatal_ = {ErrorCode::kFailed,
              fmt::format("giving up after {} failed saves in a row (checkpoint.max_failures); "
                          "earlier checkpoints are intact. The last time, {}",
                          failures_, problem.message)};
  } else {
    const Duration delay =
        setup_.options.retry_after * (1 << std::min(failures_ - 1, kMaxDoublings));
    due_at_ = std::min(due_at_.value_or(Instant::max()), now + delay);
    log(LogLevel::kWarning,
        fmt::format("{}. That is failure {} of at most {} in a row; the next try is within {}",
                    problem.message, failures_, setup_.options.max_failures,
                    format_duration(delay)));
  }
  return problem;
}

void Saves::log(LogLevel level, std::string text) {
  out_.emplace_back(action::Log{level, std::move(text)});
}

}  // namespace stepwell
