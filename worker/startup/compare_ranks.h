#pragma once

#include "worker/control/rank_link.h"
#include "worker/tracked_state.h"

namespace stepwell {

// What the run remembers: the caller's identity, and the number of lanes.
[[nodiscard]] Settings run_identity(const RunOptions& options);

// The type of CPU or GPU on which this rank's lanes are computed.
[[nodiscard]] std::string summing_processor(const RunOptions& options);

// The handshake. Throws kMismatch on every rank if they differ. Returns each rank's host, on
// rank 0.
Roster compare_ranks(RankLink& link, const Settings& library_versions, const TrackedState& state);

}  // namespace stepwell
