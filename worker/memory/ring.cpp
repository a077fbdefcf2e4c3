#include "worker/memory/ring.h"

#include <algorithm>

#include "base/error.h"

namespace stepwell::memory {

Ring::Ring(const Roster& roster, const std::vector<Demand>& demands,
           const std::vector<KeeperInfo>& keepers) {
  std::map<std::string, std::size_t> places;
  for (const KeeperInfo& keeper : keepers) {
    places[keeper.host] = loads.size();
    loads.push_back({.host = keeper.host, .available = keeper.bytes_available + keeper.bytes_held});
  }
  for (std::size_t rank = 0; rank < demands.size(); ++rank) {
    const std::size_t own = places.at(roster.hosts[rank]);
    loads[own].saves += demands[rank].share;
    // The ranks' limits may be lower than the keeper's.
    loads[own].available = demands[rank].available + keepers[own].bytes_held;
    std::vector<KeeperInfo>& chosen = keepers_by_rank.emplace_back();
    for (std::size_t i = own; i < own + std::min<std::size_t>(2, keepers.size()); ++i) {
      chosen.push_back(keepers[i % keepers.size()]);
      loads[i % keepers.size()].snapshots += 2 * demands[rank].share;
    }
  }
}

void Ring::require_fit() const {
  for (const auto& [host, snapshots, saves, available] : loads) {
    if (snapshots + saves <= available) continue;
    throw invalid(
        "checkpoint.in_memory needs {} on {}, besides {} for saves, and only {} is free there; "
        "give the job more memory or more hosts, or leave in_memory out",
        format_bytes(snapshots), host, format_bytes(saves), format_bytes(available));
  }
}

std::string Ring::describe() const {
  const Load& most = *std::ranges::max_element(loads, {}, &Load::snapshots);
  if (loads.size() == 1) {
    return fmt::format("snapshots in memory take {} on {}, and go if that host does",
                       format_bytes(most.snapshots), most.host);
  }
  return fmt::format(
      "snapshots in memory take up to {} on each of {} hosts, so that any one of them can be lost",
      format_bytes(most.snapshots), loads.size());
}

}  // namespace stepwell::memory
