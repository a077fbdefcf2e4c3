#pragma once

#include "worker/layout/layout.h"
#include "worker/saving/replica_sample.h"
#include "worker/saving/shared_work.h"
#include "worker/saving/snapshot.h"

namespace stepwell {

// Takes one snapshot after another of a rank's share, on the host and on its GPU, each with a
// sample of the replicas. For the training thread.
class Capturer {
 public:
  struct Written {
    to_master::ShardsWritten result;
    ReplicaHashesByGroup explanation;
  };

  // Finishes a snapshot and writes it, on any thread and before the next is taken. A failure is
  // part of the result.
  using Write = std::function<Written(Store&, const CheckpointExtras&, bool last_was_published)>;

  Capturer(RankLink& link, const TrackedState& state, const Layout& layout,
           const RunOptions& options, Snapshot::Buffer buffer);

  [[nodiscard]] Snapshot& snapshot();

  // Plans anew if the tensors or the layout have changed.
  void follow_changes();

  [[nodiscard]] Write capture(std::int64_t number, const CheckpointId& id, int writer);

  // Holds changes to guarded tensors back until the newest snapshot has them.
  void guard();

  // Waits briefly until no snapshot reads the tensors any more.
  void let_go() const noexcept;

 private:
  struct Shards;

  void prepare_gpu();

  RankLink& link_;
  const TrackedState& state_;
  const Layout& layout_;
  std::uint64_t planned_version_;
  ReplicaSample sample_;
  std::shared_ptr<Shards> shards_;
  std::shared_ptr<SharedWork> deferred_;  // what still reads guarded tensors on the CPU
  bool guard_seen_ = false;
};

// The exception being handled.
[[nodiscard]] Problem current_problem();

}  // namespace stepwell
