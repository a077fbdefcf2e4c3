#pragma once

#include <stepwell/run_options.h>

#include "base/env.h"
#include "coordinator/actions.h"
#include "coordinator/election.h"
#include "coordinator/membership.h"
#include "coordinator/replicas.h"

namespace stepwell {

// One attempt to commit a checkpoint: collect every rank's report, elect a writer, replace it if
// it fails or stalls, and abandon the attempt if that does not help. Only the log can settle an
// attempt that a writer has been given, so failure is never assumed before the log was asked.
class Commit {
 public:
  struct Context {
    const Membership& members;
    Election& election;
    const Timeouts& timeouts;
    Actions& out;
  };

  struct Result {
    std::optional<Problem> problem;
    bool fatal = false;
    int writer = 0;
    std::uint64_t bytes = 0;  // 0 if the writer's answer was lost
  };

  Commit(Context context, std::int64_t number, CheckpointId id, Instant now);

  void begun(int rank, const CheckpointId& id);
  void written(int rank, to_master::ShardsWritten message, Instant now);
  void replica_hashes(int rank, const to_master::ReplicaHashes& message, Instant now);
  void publish_result(int rank, const to_master::PublishResult& message, Instant now);

  // `writer` is set if the log shows the attempt as published after all.
  void abandoned(std::optional<int> writer);

  void tick(Instant now);

  [[nodiscard]] std::int64_t number() const { return number_; }
  [[nodiscard]] const CheckpointId& id() const { return id_; }
  [[nodiscard]] Instant began_at() const { return began_at_; }
  [[nodiscard]] bool begun_by(int rank) const { return begun_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] std::vector<int> awaited_ranks() const;

  // Null until the attempt is over.
  [[nodiscard]] const Result* result() const { return phase_ == Phase::kDone ? &result_ : nullptr; }

 private:
  enum class Phase { kCollecting, kNamingDrift, kPublishing, kAbandoning, kDone };

  [[nodiscard]] bool awaits_declared_work() const;
  void note_problem(int rank, const Problem& problem, bool fatal);
  void ask_about_drift(Instant now);
  void refuse_drift(Instant now);
  void elect_or_abandon(Instant now);
  void abandon(Instant now);
  void published(int writer, std::uint64_t bytes);

  Context context_;
  std::int64_t number_;
  CheckpointId id_;
  Instant began_at_;
  Instant deadline_;
  Phase phase_ = Phase::kCollecting;
  std::size_t reported_count_ = 0;
  std::vector<bool> begun_;
  std::vector<bool> reported_;
  std::vector<std::string> reports_;
  ReplicaCheck replicas_;
  std::vector<int> writers_;  // in the order tried
  Result result_;
};

}  // namespace stepwell
