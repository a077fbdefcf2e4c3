#pragma once

#include "storage/run/checkpoint/checkpoint_reader.h"
#include "worker/control/rank_link.h"

namespace stepwell {

// Restores one checkpoint from a bucket so that what all ranks want is fetched once: rank 0
// downloads it and broadcasts it, and every rank checks the hashes. All ranks make one of these
// together, and call `read` or `withdraw`.
class SharedRestore {
 public:
  // With `shared` off, each rank reads by itself.
  SharedRestore(RankLink& link, Communicator& group, std::shared_ptr<Store> store, bool shared);

  // For the CheckpointReader.
  [[nodiscard]] std::shared_ptr<Store> store() const;

  void read(CheckpointReader& reader, const std::vector<TensorTarget>& targets, GpuStream stream);

  // For a rank that has found damage. Does nothing after `read`.
  void withdraw() { (void)agree(""); }

 private:
  class BroadcastStore;

  // Takes a letter for each stored tensor, and returns those that are the same on every rank.
  [[nodiscard]] std::string agree(std::string proposal);

  RankLink& link_;
  std::shared_ptr<BroadcastStore> store_;
  bool must_agree_;
};

}  // namespace stepwell
