#pragma once

#include <string>
#include <vector>

#include "storage/run/checkpoint/manifest.h"
#include "storage/run/log/entry.h"
#include "storage/stores/store.h"

namespace stepwell {

struct SealRequest {
  std::string run_id;
  CheckpointId id;
  std::vector<std::string> reports;  // by rank: all from encode_report, or all from write_tables
  int writer = 0;
};

// The elected writer's work short of the log: checks that it sees every reported file at its size,
// outwaiting the store's `absence_lag`, then durably writes the Hugging Face index, piece tables
// and the manifest. Their bytes do not depend on the writer, and two writers may do this at once.
// Throws kInvalid if the pieces do not tile, and kStorage for a file that it cannot see.
[[nodiscard]] entry::Publish seal_checkpoint(Store& store, const Env& env, SealRequest request);

// What the log says of a checkpoint with this manifest, whose stored text is `text`.
[[nodiscard]] entry::Publish publish_entry(const Manifest& manifest, std::string_view text,
                                           int writer);

}  // namespace stepwell
