#pragma once

#include "worker/control/rank_link.h"
#include "worker/startup/shared_reads.h"

namespace stepwell {

// How this rank gets at a store that maybe not all ranks reach.
struct StoreAccess {
  std::shared_ptr<Store> store;
  std::optional<int> position;  // among the ranks that reach it
  int count = 0;                // of those
  bool shares_reads = false;
  std::shared_ptr<SharedReads> shared;  // `store` again, on those ranks if they share their reads

  // On rank 0: who reaches it, and words for who does not and whom they go through.
  std::vector<int> reaching;
  std::string cut_off;
  std::string relays;
};

struct StoreView {
  std::shared_ptr<Store> store;  // as this rank opens it; of no use if it has `blindness`
  std::string blindness;         // why it does not see what rank 0 does
  std::string url;               // as rank 0 knows it
};

// All ranks call it together. Those that do not see the store are dealt out over those that do.
// With `share_reads` the result can only read, and keeps up to `kept_bytes` for other ranks.
[[nodiscard]] StoreAccess reach_store(RankLink& link, const Roster& roster, const StoreView& view,
                                      bool share_reads = false, std::uint64_t kept_bytes = 0);

}  // namespace stepwell
