#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "transport/communicator.h"
#include "transport/sum/lane_tree.h"

// Who sends what to whom in an exact sum. Each rank owns a slice of each bucket. For that slice,
// every other host sends it the sums of the largest subtrees that the host holds; the owner
// finishes the tree, and sends the result back to each host once.
namespace stepwell {

// Slices tile the gradient in rank order and start on cache lines. The last ones may be empty.
[[nodiscard]] Slice slice_of(std::size_t count, int ranks, int rank);

// Which ranks share memory. Hosts are numbered in the order of their first ranks.
class Topology {
 public:
  // Ranks with equal identities are on one host.
  explicit Topology(const std::vector<std::string>& identities);

  // Every rank on a host of its own.
  [[nodiscard]] static Topology separate(int ranks);

  [[nodiscard]] int ranks() const { return static_cast<int>(host_of_.size()); }
  [[nodiscard]] int hosts() const { return static_cast<int>(ranks_on_.size()); }
  [[nodiscard]] int host_of(int rank) const { return host_of_[rank]; }
  [[nodiscard]] const std::vector<int>& ranks_on(int host) const { return ranks_on_[host]; }

  // The ranks of `rank`'s host, in order and with itself among them.
  [[nodiscard]] const std::vector<int>& neighbours(int rank) const {
    return ranks_on(host_of(rank));
  }

  // The rank of `host` that deals with `owner`, who is on another host.
  [[nodiscard]] int contact(int host, int owner) const;

 private:
  std::vector<int> host_of_;
  std::vector<int> position_of_;  // a rank's place when all are listed host by host
  std::vector<std::vector<int>> ranks_on_;
};

// The parts of a gradient that leave a host one by one, last first, as the backward pass finishes
// them. A job on one host has nothing to overlap, and one bucket.
[[nodiscard]] std::vector<Slice> cut_into_buckets(std::size_t count, const Topology& topology,
                                                  std::size_t most);

// One rank's traffic for one split. Between two ranks, subtrees travel in lane order.
struct SumPlan {
  struct Incoming {
    LaneRange lanes;
    int from = 0;
  };

  std::vector<LaneRange> outgoing;  // this host's subtrees
  std::vector<int> owners;          // get their slice of each, and send back the result
  std::vector<Incoming> incoming;   // the other hosts' subtrees, for this rank's slice
  std::vector<int> contacts;        // get this rank's slice of the result
};

// Rank r computes the lanes from split[r] up to split[r + 1].
[[nodiscard]] SumPlan plan_sum(const Topology& topology, const std::vector<int>& split, int rank);

[[nodiscard]] bool is_valid_split(const std::vector<int>& split, int ranks, int lanes);

}  // namespace stepwell
