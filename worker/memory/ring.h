#pragma once

#include "coordinator/roster.h"
#include "worker/memory/messages.h"

namespace stepwell::memory {

// What a rank needs for a snapshot, and what its host has.
struct Demand {
  std::uint64_t share = 0;
  std::uint64_t available = 0;
};
STEPWELL_WIRE_FIELDS(Demand, it.share, it.available)

// Who keeps each rank's part: its own host, and the next one in a ring.
struct Ring {
  struct Load {
    std::string host;
    std::uint64_t snapshots = 0;  // in both slots, with other hosts' copies
    std::uint64_t saves = 0;      // the buffers of its ranks' saves
    std::uint64_t available = 0;
  };

  // `keepers` has one for each host of the job, and may have more.
  Ring(const Roster& roster, const std::vector<Demand>& demands,
       const std::vector<KeeperInfo>& keepers);

  // Throws kInvalid.
  void require_fit() const;

  [[nodiscard]] std::string describe() const;

  std::vector<std::vector<KeeperInfo>> keepers_by_rank;
  std::vector<Load> loads;
};

}  // namespace stepwell::memory
