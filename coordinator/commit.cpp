#include "coordinator/commit.h"

#include "base/error.h"

namespace stepwell {
namespace {

constexpr std::size_t kMaxWriters = 3;

// No other writer and no later attempt would fare better.
bool is_fatal(ErrorCode code) {
  return code == ErrorCode::kNotOwner || code == ErrorCode::kInvalid ||
         code == ErrorCode::kUnsupported;
}

}  // namespace

Commit::Commit(Context context, std::int64_t number, CheckpointId id, Instant now)
    : context_(context),
      number_(number),
      id_(std::move(id)),
      began_at_(now),
      deadline_(now + context.timeouts.save),
      begun_(context.members.roster().hosts.size()),
      reported_(begun_.size()),
      reports_(begun_.size()) {}

void Commit::begun(int rank, const CheckpointId& id) {
  begun_[static_cast<std::size_t>(rank)] = true;
  if (id == id_ || phase_ != Phase::kCollecting) return;
  result_.problem = {ErrorCode::kMismatch,
                     fmt::format("{} saves step {} while another rank saves step {}; every rank "
                                 "must save the same steps",
                                 context_.members.roster().name(rank), id.step, id_.step)};
  result_.fatal = true;
  phase_ = Phase::kDone;
}

void Commit::written(int rank, to_master::ShardsWritten message, Instant now) {
  const auto index = static_cast<std::size_t>(rank);
  if (phase_ != Phase::kCollecting || reported_[index]) return;
  reported_[index] = true;
  if (message.problem) {
    note_problem(rank, *message.problem, message.fatal);
  } else {
    reports_[index] = std::move(message.report);
    replicas_.add(rank, message.replica_digests);
  }
  // Even after a failure all ranks are awaited, so that none still writes when clean-up begins.
  if (++reported_count_ < reports_.size()) return;

  if (result_.problem) {
    abandon(now);
  } else if (replicas_.find_drift()) {
    ask_about_drift(now);
  } else {
    elect_or_abandon(now);
  }
}

void Commit::replica_hashes(int rank, const to_master::ReplicaHashes& message, Instant now) {
  if (phase_ != Phase::kNamingDrift) return;
  replicas_.answered(rank, message);
  if (replicas_.awaited().empty()) refuse_drift(now);
}

void Commit::publish_result(int rank, const to_master::PublishResult& message, Instant now) {
  if (phase_ < Phase::kPublishing || phase_ == Phase::kDone) return;
  if (!message.problem) {
    published(message.writer, message.bytes);
    return;
  }
  if (phase_ != Phase::kPublishing || rank != writers_.back()) return;
  result_.problem.reset();
  note_problem(rank, *message.problem, false);
  elect_or_abandon(now);
}

void Commit::abandoned(std::optional<int> writer) {
  if (phase_ != Phase::kAbandoning) return;
  if (writer) published(*writer, 0);
  phase_ = Phase::kDone;
}

void Commit::tick(Instant now) {
  if (phase_ == Phase::kCollecting && awaits_declared_work())
    deadline_ = now + context_.timeouts.save;
  if (phase_ == Phase::kDone || now < deadline_) return;
  const Roster& roster = context_.members.roster();
  if (phase_ == Phase::kCollecting) {
    if (!result_.problem) {
      result_.problem = {
          ErrorCode::kTimeout,
          fmt::format("the shards of {} did not land within {}; check that storage "
                      "answers there, or raise timeouts.save",
                      roster.name(awaited_ranks()), format_duration(context_.timeouts.save))};
    }
    abandon(now);
  } else if (phase_ == Phase::kNamingDrift) {
    refuse_drift(now);
  } else if (phase_ == Phase::kPublishing) {
    result_.problem = {
        ErrorCode::kTimeout,
        fmt::format("the writer, {}, did not publish within {}; check that storage "
                    "answers there, or raise timeouts.writer",
                    roster.name(writers_.back()), format_duration(context_.timeouts.writer))};
    elect_or_abandon(now);
  } else {
    // The log does not answer. The next entry of this job fences the attempt just as well.
    phase_ = Phase::kDone;
  }
}

std::vector<int> Commit::awaited_ranks() const {
  if (phase_ == Phase::kPublishing) return {writers_.back()};
  if (phase_ == Phase::kNamingDrift) return replicas_.awaited();
  if (phase_ != Phase::kCollecting) return {0};
  std::vector<int> ranks;
  for (std::size_t rank = 0; rank < reported_.size(); ++rank) {
    if (!reported_[rank]) ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

// Such work has its own limit, and the rank's time for its shards starts after it.
bool Commit::awaits_declared_work() const {
  for (int rank = 0; rank < std::ssize(begun_); ++rank) {
    const Progress::Activity activity = context_.members.progress(rank).activity;
    if (!begun_by(rank) && activity == Progress::Activity::kDeclared) return true;
  }
  return false;
}

void Commit::note_problem(int rank, const Problem& problem, bool fatal) {
  fatal = fatal || is_fatal(problem.code);
  if (result_.problem && (result_.fatal || !fatal)) return;
  result_.problem = {problem.code,
                     fmt::format("{}: {}", context_.members.roster().name(rank), problem.message)};
  result_.fatal = fatal;
}

void Commit::ask_about_drift(Instant now) {
  phase_ = Phase::kNamingDrift;
  deadline_ = now + context_.timeouts.writer;
  for (const int rank : replicas_.awaited()) {
    context_.out.emplace_back(
        action::Send{rank, to_rank::ReplicaQuestion{number_, replicas_.group()}});
  }
}

void Commit::refuse_drift(Instant now) {
  result_.problem = replicas_.drift(context_.members.roster(), id_.step);
  // The next save would sample other blocks, and might miss the drift.
  result_.fatal = true;
  abandon(now);
}

void Commit::elect_or_abandon(Instant now) {
  std::optional<int> writer;
  if (!result_.fatal && writers_.size() < kMaxWriters) {
    writer = context_.election.elect(writers_,
                                     [&](int rank) { return context_.members.healthy(rank, now); });
  }
  if (!writer) {
    abandon(now);
    return;
  }
  if (result_.problem) {
    context_.out.emplace_back(action::Log{
        LogLevel::kWarning,
        fmt::format("{} replaces the writer of step {}: {}",
                    context_.members.roster().name(*writer), id_.step, result_.problem->message)});
  }
  // A writer gets the shards of every rank, or nothing.
  STEPWELL_CHECK(reported_count_ == reports_.size() && (!result_.problem || !writers_.empty()));
  phase_ = Phase::kPublishing;
  deadline_ = now + context_.timeouts.writer;
  writers_.push_back(*writer);
  context_.out.emplace_back(action::Send{*writer, to_rank::Elected{number_, id_, reports_}});
}

void Commit::abandon(Instant now) {
  STEPWELL_CHECK(result_.problem && phase_ < Phase::kAbandoning);
  phase_ = Phase::kAbandoning;
  deadline_ = now + context_.timeouts.writer;
  context_.out.emplace_back(action::Abandon{number_, id_, result_.problem->message});
}

void Commit::published(int writer, std::uint64_t bytes) {
  result_ = {.writer = writer, .bytes = bytes};
  phase_ = Phase::kDone;
}

}  // namespace stepwell
