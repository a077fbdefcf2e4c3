#include "worker/startup/store_access.h"

#include "worker/startup/typed_round.h"

namespace stepwell {

struct StorePlace {
  std::optional<int> position;
  int count = 0;
  int relayed = 0;  // how many ranks go through this one
};
STEPWELL_WIRE_FIELDS(StorePlace, it.position, it.count, it.relayed)

namespace {

constexpr std::string_view kReaching = "looking for the run's storage";

// Invitations by distance; a rank that is cut off gets its relay's at distance 0.
using Peers = std::map<int, std::string>;

// Rank 0's part.
class RelayPlan {
 public:
  RelayPlan(const std::vector<std::string>& blindness, const Roster& roster, const std::string& url,
            StoreAccess& access)
      : reaching_(access.reaching), places_(blindness.size()) {
    for (int rank = 0; rank < std::ssize(blindness); ++rank) {
      (blindness[static_cast<std::size_t>(rank)].empty() ? access.reaching : cut_off_)
          .push_back(rank);
    }
    for (StorePlace& place : places_) place.count = static_cast<int>(reaching_.size());
    for (int position = 0; position < std::ssize(reaching_); ++position) {
      places_[rank_at(position)].position = position;
    }
    for (int i = 0; i < std::ssize(cut_off_); ++i) ++places_[rank_at(i)].relayed;
    if (cut_off_.empty()) return;
    access.cut_off = fmt::format("{} cannot see {} ({})", roster.name(cut_off_), url,
                                 blindness[static_cast<std::size_t>(cut_off_.front())]);
    access.relays = roster.name(
        std::vector(reaching_.begin(),
                    reaching_.begin() + std::min(std::ssize(reaching_), std::ssize(cut_off_))));
  }

  [[nodiscard]] const std::vector<StorePlace>& places() const { return places_; }

  [[nodiscard]] std::vector<Peers> peers(const std::vector<std::string>& invitations,
                                         bool share_reads) const {
    std::vector<Peers> peers(invitations.size());
    for (int i = 0; i < std::ssize(cut_off_); ++i) {
      peers[static_cast<std::size_t>(cut_off_[static_cast<std::size_t>(i)])][0] =
          invitations[rank_at(i)];
    }
    const int count = static_cast<int>(reaching_.size());
    for (int position = 0; share_reads && position < count; ++position) {
      for (const int distance : SharedReads::hops(position, count)) {
        peers[rank_at(position)][distance] = invitations[rank_at(position + distance)];
      }
    }
    return peers;
  }

 private:
  [[nodiscard]] std::size_t rank_at(int position) const {
    return static_cast<std::size_t>(
        reaching_[static_cast<std::size_t>(position) % reaching_.size()]);
  }

  const std::vector<int>& reaching_;
  std::vector<int> cut_off_;
  std::vector<StorePlace> places_;
};

}  // namespace

StoreAccess reach_store(RankLink& link, const Roster& roster, const StoreView& view,
                        bool share_reads, std::uint64_t kept_bytes) {
  StoreAccess access{.store = view.store, .shares_reads = share_reads};
  std::optional<RelayPlan> plan;
  const StorePlace place =
      scatter_round(link, kReaching, view.blindness, [&](const std::vector<std::string>& all) {
        return plan.emplace(all, roster, view.url, access).places();
      });
  access.position = place.position;
  access.count = place.count;
  if (!share_reads && place.count == link.size()) return access;

  int callers = place.relayed;
  if (share_reads && place.position) {
    access.store = access.shared =
        std::make_shared<SharedReads>(view.store, *place.position, place.count, kept_bytes);
    callers += static_cast<int>(SharedReads::hops(*place.position, place.count).size());
  }
  const Peers invitations = scatter_round(
      link, kReaching, callers > 0 ? link.offer_store(access.store, callers) : std::string(),
      [&](const auto& all) { return plan->peers(all, share_reads); });
  std::map<int, std::shared_ptr<Store>> peers;
  for (const auto& [distance, invitation] : invitations) {
    peers[distance] = link.relayed_store(invitation, view.url, distance != 0);
  }
  if (!place.position) access.store = peers.at(0);
  if (access.shared) access.shared->connect(std::move(peers));
  // Nobody asks a rank that has yet to connect to its own peers.
  if (share_reads) link.round(kReaching, "", [](const auto& /*parts*/) { return std::string(); });
  return access;
}

}  // namespace stepwell
