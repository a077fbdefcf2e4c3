#pragma once

#include "worker/layout/layout.h"
#include "worker/saving/replica_sample.h"
#include "worker/saving/shared_work.h"
#include "worker/saving/snapshot.h"

namespace stepwell {

// Where a job saves, as start-up settled it.
struct SaveDestination {
  std::shared_ptr<Store> store;
  std::string run_id;
  std::shared_ptr<Recorder> recorder;  // on rank 0
};

// A rank's part in saving: the snapshot, its shards and, when elected, the publishing.
class Saver {
 public:
  // Maps the snapshot buffer, so that a limit on memory shows before the run is claimed. Its pages
  // are faulted in beside the first steps.
  Saver(RankLink& link, const TrackedState& state, Layout& layout);

  void connect(SaveDestination destination);

  // Waits for the save in flight.
  void settle();

  // Waits for the save in flight, then starts one unless `step` is published. `prepare` is called
  // just before the snapshot.
  void save(std::int64_t step, const std::function<CheckpointExtras()>& prepare);

  // Holds changes to guarded tensors back until the newest snapshot has them.
  void guard();

  // Waits briefly until no snapshot reads the tensors any more.
  void let_go() const noexcept;

 private:
  struct Shards;
  class Publisher;

  void wait_for_earlier_save(std::int64_t step);
  void prepare_gpu();
  void start_save(const std::function<CheckpointExtras()>& prepare);
  void snapshot_and_write(const Rank::Save& save, CheckpointExtras extras);
  void follow_changes();

  RankLink& link_;
  const TrackedState& state_;
  Layout& layout_;
  std::uint64_t planned_version_;
  const std::uint64_t bytes_at_start_;
  ReplicaSample sample_;
  std::shared_ptr<Shards> shards_;
  std::shared_ptr<SharedWork> deferred_;  // what still reads guarded tensors on the CPU
  SaveDestination destination_;
  bool guard_seen_ = false;
  Instant quiet_until_;
  TaskThread shard_thread_;
};

}  // namespace stepwell
