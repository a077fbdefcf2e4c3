#include "transport/sum/sum_plan.h"

#include <algorithm>
#include <map>

#include "base/bytes.h"

namespace stepwell {
namespace {

constexpr std::size_t kSliceAlignment = 32;  // a cache line even of 16-bit elements

// Shorter messages leave a link idle.
constexpr std::size_t kLeastSliceOfBucket = 256 * kKiB / sizeof(float);

}  // namespace

Slice slice_of(std::size_t count, int ranks, int rank) {
  const std::size_t size = round_up(divide_up(count, ranks), kSliceAlignment);
  const std::size_t begin = std::min(count, size * rank);
  return {begin, std::min(size, count - begin)};
}

Topology::Topology(const std::vector<std::string>& identities) : position_of_(identities.size()) {
  std::map<std::string_view, int> numbers;
  for (const std::string& identity : identities) {
    const auto [entry, added] = numbers.emplace(identity, hosts());
    if (added) ranks_on_.emplace_back();
    ranks_on_[entry->second].push_back(ranks());
    host_of_.push_back(entry->second);
  }
  int position = 0;
  for (const std::vector<int>& members : ranks_on_) {
    for (const int rank : members) position_of_[rank] = position++;
  }
}

Topology Topology::separate(int ranks) {
  std::vector<std::string> identities(ranks);
  for (int rank = 0; rank < ranks; ++rank) identities[rank] = std::to_string(rank);
  return Topology(identities);
}

int Topology::contact(int host, int owner) const {
  const std::vector<int>& members = ranks_on(host);
  return members[position_of_[owner] % members.size()];
}

std::vector<Slice> cut_into_buckets(std::size_t count, const Topology& topology, std::size_t most) {
  const std::size_t affordable = count / (kLeastSliceOfBucket * topology.ranks());
  if (topology.hosts() == 1) most = 1;
  const auto number = static_cast<int>(std::clamp<std::size_t>(affordable, 1, most));
  std::vector<Slice> buckets;
  for (int bucket = number; bucket-- > 0;) buckets.push_back(slice_of(count, number, bucket));
  return buckets;
}

SumPlan plan_sum(const Topology& topology, const std::vector<int>& split, int rank) {
  const int ranks = topology.ranks();
  const int home = topology.host_of(rank);
  SumPlan plan;

  // A run of lanes on one host goes on across ranks of other hosts that have no lane.
  for (int first = 0, next = 0; first < ranks; first = next) {
    const int host = topology.host_of(first);
    while (next < ranks && (topology.host_of(next) == host || split[next] == split[next + 1])) {
      ++next;
    }
    for (const LaneRange node : subtrees_within(split.back(), {split[first], split[next]})) {
      if (host == home) {
        plan.outgoing.push_back(node);
      } else {
        plan.incoming.push_back({node, topology.contact(host, rank)});
      }
    }
  }

  // Each rank starts with its successor, so that they do not all send to one host at once.
  for (int distance = 1; distance < ranks; ++distance) {
    const int owner = (rank + distance) % ranks;
    if (topology.host_of(owner) != home && topology.contact(home, owner) == rank) {
      plan.owners.push_back(owner);
    }
  }
  for (int distance = 1; distance < topology.hosts(); ++distance) {
    plan.contacts.push_back(topology.contact((home + distance) % topology.hosts(), rank));
  }
  return plan;
}

bool is_valid_split(const std::vector<int>& split, int ranks, int lanes) {
  return std::ssize(split) == ranks + 1 && split.front() == 0 && split.back() == lanes &&
         std::ranges::is_sorted(split);
}

}  // namespace stepwell
