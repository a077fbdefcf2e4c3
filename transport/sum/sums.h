#pragma once

#include <algorithm>
#include <memory>
#include <span>

#include "transport/communicator.h"
#include "transport/sum/host_memory.h"
#include "transport/sum/sum_plan.h"

namespace stepwell {

// Moves floats between ranks that share no memory.
class Network {
 public:
  virtual ~Network() = default;

  // These only start a transfer, of any size. Between two ranks, transfers match in order.
  virtual void send(std::span<const float> values, int to) = 0;
  virtual void receive(std::span<float> values, int from) = 0;

  // Until all that were started are done.
  virtual void wait(const Poll& poll) = 0;

  // Moves what can be moved without waiting. True if another call may move more.
  virtual bool progress() = 0;

  // A collective. Another network between the same ranks, or null if there can be none.
  [[nodiscard]] virtual std::unique_ptr<Network> duplicate(const Poll& poll) = 0;

  // Whether `progress` has seen this receive end. Some networks never tell before a `wait`.
  [[nodiscard]] virtual bool has_received(std::span<const float> room, int from) const = 0;

  // Sums over all ranks in place, in an order of the library's choosing.
  virtual void all_reduce(std::span<float> values, const Poll& poll) = 0;

  // A transfer cannot be called back, so if any is unfinished, `memory` is kept for good.
  virtual void abandon(std::shared_ptr<void> memory) noexcept = 0;
};

// Where one rank stands in its job. The default is a rank alone.
struct Placement {
  Topology topology = Topology::separate(1);
  int rank = 0;
  bool crowded = false;  // its host has more ranks than processors

  [[nodiscard]] int local_rank() const {
    const std::vector<int>& neighbours = topology.neighbours(rank);
    return static_cast<int>(std::ranges::find(neighbours, rank) - neighbours.begin());
  }
};

// Throws kInvalid.
void check_gradient_options(const GradientOptions& options);

// A collective. Throws kMismatch: ranks that differ would read past each other's buffers.
void check_ranks_agree(const GradientOptions& options, const Gather& gather);

// The size of the HostMemory that an exact sum needs.
[[nodiscard]] std::size_t exact_sum_bytes(const GradientOptions& options, const Placement& place);

// The ranks of a host pass the same `memory`. `network` may be null if there is one host. With its
// duplicate as `way_back`, the results of a sum in place leave early too.
[[nodiscard]] std::unique_ptr<GradientSum> make_exact_sum(
    const GradientOptions& options, Placement place, HostMemory memory,
    std::unique_ptr<Network> network, std::unique_ptr<Network> way_back = nullptr);

// `network` may be null if there is one rank.
[[nodiscard]] std::unique_ptr<GradientSum> make_fast_sum(const GradientOptions& options,
                                                         const Placement& place,
                                                         std::unique_ptr<Network> network);

// What follows, ranks settle together before they can sum, whatever carries their messages.

// Ranks with equal `host`s are on one host.
[[nodiscard]] Placement find_placement(int rank, const std::string& host, const Gather& gather);

// The first that any rank has, or else nothing.
[[nodiscard]] std::string first_objection(Communicator& group, const std::string& mine,
                                          const Poll& poll);

// Through shared memory within a host, and through the group's network between hosts.
[[nodiscard]] std::unique_ptr<GradientSum> set_up_exact_sum(Communicator& group,
                                                            const GradientOptions& options,
                                                            Placement place, const Poll& poll);

}  // namespace stepwell
