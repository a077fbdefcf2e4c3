#pragma once

#include "storage/run/checkpoint/checkpoint_reader.h"
#include "worker/startup/shared_restore.h"
#include "worker/tracked_state.h"

namespace stepwell {

using BeforeRestore = std::function<void(Restoring&)>;

struct LoadRequest {
  int rank = 0;
  int ranks = 1;
  bool model_only = false;
  bool allow_change = false;
  BeforeRestore before{};  // may change the tracked state
};

// Fills the tracked tensors from a checkpoint, and checks this rank's turn of the files that are
// left, so that together the ranks verify all of it. Tensors that are missing, extra or of another
// type or shape throw kMismatch with nothing written; with `allow_change` they are left as they
// are, and returned as a list.
std::vector<std::string> load_state(CheckpointReader& reader, SharedRestore& restore,
                                    const TrackedState& state, const LoadRequest& request);

}  // namespace stepwell
