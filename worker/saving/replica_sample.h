#pragma once

#include "coordinator/messages.h"
#include "worker/layout/rank_layout.h"
#include "worker/saving/gpu_copier.h"

namespace stepwell {

// Hashes a window of every tensor and box that other ranks hold too, for the master to compare. The
// windows move on with each save, so that every byte has its turn, and they are small beside the
// copy that a rank makes anyway.
class ReplicaSample {
 public:
  using Hashes = std::vector<std::uint64_t>;

  // What the hashes are of, in their order. It outlives the tensors.
  struct Label {
    int group = 0;
    std::string name;
  };
  using Labels = std::shared_ptr<const std::vector<Label>>;

  // `shared` is by group; the replicated ones among `tensors` are group 0.
  ReplicaSample(const std::vector<const Tracked*>& tensors, int ranks,
                const CheckpointOptions& options, const std::map<int, SharedBoxes>& shared = {});

  [[nodiscard]] const Labels& labels() const { return labels_; }

  // A window that is left to `fill_in`, which threads may call side by side.
  struct Late {
    std::size_t tensor = 0;
    Bytes window;
  };

  // Those of tensors on a GPU are blank. With `guarded`, so are the ones that it is given.
  [[nodiscard]] Hashes hashes(std::uint64_t turn, std::vector<Late>* guarded = nullptr) const;

  // The windows of tensors on a GPU are copied first, into `room` of at least `gpu_bytes`, and
  // hashed when they have arrived.
  [[nodiscard]] std::size_t gpu_bytes() const;
  [[nodiscard]] std::vector<Late> add_gpu_copies(std::uint64_t turn, MutableBytes room,
                                                 std::vector<GpuCopy>& copies) const;
  static void fill_in(Hashes& hashes, const Late& late);

  // Puts one digest for each group into `report`, and returns what they stand for.
  [[nodiscard]] static ReplicaHashesByGroup digest(const Labels& labels, const Hashes& hashes,
                                                   to_master::ShardsWritten& report);

 private:
  [[nodiscard]] Bytes window(std::size_t tensor, std::uint64_t turn) const;

  std::optional<std::uint64_t> list_hash_;  // it comes last
  std::vector<const Tracked*> tensors_;
  std::vector<std::uint64_t> windows_;  // how many each tensor has
  Labels labels_;
};

}  // namespace stepwell
