#pragma once

#include "worker/layout/rank_layout.h"
#include "worker/saving/frozen.h"
#include "worker/saving/spread.h"

namespace stepwell {

// Which files a rank writes.
class ShardPlan {
 public:
  // `shards` ranks save replicated tensors; 0 for all.
  ShardPlan(const std::vector<const Tracked*>& tensors, const Duties& duties, int ranks,
            int shards);

  // With fewer shards than ranks, the shares go round with the writer.
  [[nodiscard]] std::size_t shares() const { return shares_.size(); }
  [[nodiscard]] bool goes_round() const { return goes_round_; }

  // For the rank that is `slot` places after the first with a share.
  [[nodiscard]] std::vector<ShardFile> files(std::size_t slot, const FrozenTensors& frozen) const;

  [[nodiscard]] bool tabled() const { return tiled_ != nullptr; }

  // Format 2, on rank 0: every tensor but the per-rank values, with tilings that say who saves what
  // when `first_rank` has the first share.
  [[nodiscard]] Manifest tiled(int first_rank) const;

  // A file of frozen tensors is closed once it has this many bytes, so that buckets can copy it.
  static constexpr std::uint64_t kFrozenFileBytes = kGiB;

 private:
  struct Item {
    const Tracked* tensor;
    Region region;
    Bytes bytes;
  };

  [[nodiscard]] std::vector<Item> items(std::size_t slot, Section section) const;
  [[nodiscard]] int files_before(std::size_t slot, Section section) const;

  std::vector<const Tracked*> saved_;       // of those that are not replicated
  std::set<Section> on_every_rank_;         // sections for which every rank writes a file
  std::vector<std::vector<Share>> shares_;  // by slot
  int ranks_;
  bool goes_round_;
  std::shared_ptr<const Manifest> tiled_;
};

}  // namespace stepwell
