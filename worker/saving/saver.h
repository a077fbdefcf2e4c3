#pragma once

#include "worker/saving/capturer.h"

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
  void guard() { capturer_.guard(); }

  // Waits briefly until no snapshot reads the tensors any more.
  void let_go() const noexcept { capturer_.let_go(); }

 private:
  class Publisher;

  void wait_for_earlier_save(std::int64_t step);
  void start_save(const std::function<CheckpointExtras()>& prepare);
  void snapshot_and_write(const Rank::Save& save, CheckpointExtras extras);

  RankLink& link_;
  const TrackedState& state_;
  Layout& layout_;
  const std::uint64_t bytes_at_start_;
  Capturer capturer_;
  SaveDestination destination_;
  Instant quiet_until_;
  TaskThread shard_thread_;
};

}  // namespace stepwell
