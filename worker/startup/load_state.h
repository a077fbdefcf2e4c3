#pragma once

#include "storage/run/checkpoint/checkpoint_reader.h"
#include "worker/startup/joint_fit.h"
#include "worker/startup/shared_restore.h"
#include "worker/tracked_state.h"

namespace stepwell {

using BeforeRestore = std::function<void(Restoring&)>;

struct LoadRequest {
  int rank = 0;
  int ranks = 1;
  bool model_only = false;
  bool allow_change = false;
  BeforeRestore before{};         // may change the tracked state
  JointFit* joint_fit = nullptr;  // for a job with subsets
};

// Whose stored value `rank` gets; nothing if it keeps its own. Throws kMismatch for a refusal.
[[nodiscard]] std::optional<int> source_rank(std::string_view name, OnResize rule, int rank,
                                             int ranks, int saved_ranks);

// Compares the tensors to fill with a checkpoint's.
struct Fit {
  std::set<std::string> accounted_for{};  // of the stored names
  std::vector<std::string> differences{};

  // `stored` is null if the checkpoint lacks it.
  bool takes(const TensorSpec& spec, const TensorSpec* stored);
  // Afterwards, for each stored tensor that should have been taken.
  void expect(const std::string& stored);
  [[nodiscard]] std::string listed() const;
};

// Fills the tracked tensors from a checkpoint, and checks this rank's turn of the files that are
// left, so that together the ranks verify all of it. Tensors that are missing, extra or of another
// type or shape throw kMismatch with nothing written; with `allow_change` they are left as they
// are, and returned as a list.
std::vector<std::string> load_state(CheckpointReader& reader, SharedRestore& restore,
                                    const TrackedState& state, const LoadRequest& request);

}  // namespace stepwell
