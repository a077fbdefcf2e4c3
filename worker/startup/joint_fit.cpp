#include "worker/startup/joint_fit.h"

#include "coordinator/handshake.h"
#include "worker/startup/load_state.h"
#include "worker/startup/typed_round.h"

namespace stepwell {

struct RankFit {
  bool withdrawn = false;
  std::string accounted_for;  // a letter for each stored name
  std::vector<std::string> differences;
};
STEPWELL_WIRE_FIELDS(RankFit, it.withdrawn, it.accounted_for, it.differences)

namespace {

constexpr char kAccountedFor = 'y';

// Every rank gets them, and a message shows only the first.
constexpr std::size_t kMaxJointDifferences = 1000;

std::vector<std::string> join_fits(const std::vector<std::optional<RankFit>>& fits,
                                   const std::vector<std::string_view>& stored) {
  Fit all;
  std::set<std::string_view> seen;
  for (const std::optional<RankFit>& fit : fits) {
    if (!fit) continue;
    if (fit->withdrawn) return {};
    for (std::size_t i = 0; i < stored.size(); ++i) {
      if (fit->accounted_for.at(i) == kAccountedFor) all.accounted_for.emplace(stored[i]);
    }
    for (const std::string& difference : fit->differences) {
      if (seen.insert(difference).second) all.differences.push_back(difference);
    }
  }
  for (const std::string_view name : stored) all.expect(std::string(name));
  if (all.differences.size() > kMaxJointDifferences) all.differences.resize(kMaxJointDifferences);
  return all.differences;
}

// Of the ranks whose fits are equal, only the first sends its own.
std::vector<std::string> exchange_fits(RankLink& link, const RankFit& own,
                                       const std::vector<std::string_view>& stored) {
  const bool asked = scatter_round(link, "restoring", hash_text(wire::encode(own)).hex(),
                                   [](const std::vector<std::string>& digests) {
                                     std::vector<bool> first(digests.size());
                                     for (const std::vector<int>& ranks : group_ranks(digests)) {
                                       first[static_cast<std::size_t>(ranks.front())] = true;
                                     }
                                     return first;
                                   });
  return typed_round(link, "restoring", asked ? std::optional(own) : std::nullopt,
                     [&](const auto& fits) { return join_fits(fits, stored); });
}

}  // namespace

void JointFit::join(Fit& fit, const std::vector<std::string_view>& stored) {
  joined_ = true;
  RankFit own{.differences = std::move(fit.differences)};
  for (const std::string_view name : stored) {
    own.accounted_for += fit.accounted_for.contains(std::string(name)) ? kAccountedFor : '-';
  }
  fit.differences = exchange_fits(link_, own, stored);
}

void JointFit::withdraw() {
  if (!std::exchange(joined_, true)) (void)exchange_fits(link_, {.withdrawn = true}, {});
}

}  // namespace stepwell
