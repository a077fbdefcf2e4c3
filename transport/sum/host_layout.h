#pragma once

#include <unistd.h>

#include "transport/sum/sums.h"

namespace stepwell {

// A barrier for the ranks of one host. It lives in their shared memory, and starts as zeros.
class HostBarrier {
 public:
  // What a rank wrote before this, all can read after it. Unusable once `poll` has thrown.
  void arrive_and_wait(int ranks, bool crowded, const Poll& poll);

 private:
  alignas(64) std::uint32_t arrived_;
  alignas(64) std::uint32_t round_;
  std::uint32_t sleepers_;
};

// A host's memory in an exact sum: the barrier, a counter for each rank, the result, and then room
// for each rank's buffers.
struct HostLayout {
  static constexpr std::size_t kCacheLine = 64;

  HostLayout(const GradientOptions& options, const Placement& place)
      : local_ranks(place.topology.neighbours(place.rank).size()),
        page(static_cast<std::size_t>(sysconf(_SC_PAGESIZE))),
        result_offset(round_up(counter_offset(local_ranks), page)),
        stride(round_up(options.count * sizeof(float), page)),
        buffers_per_rank(most_buffers(options.lanes)),
        total(buffer_offset(local_ranks, 0)) {}

  [[nodiscard]] static std::size_t counter_offset(std::size_t local_rank) {
    return sizeof(HostBarrier) + (local_rank * kCacheLine);
  }
  [[nodiscard]] std::size_t buffer_offset(std::size_t local_rank, std::size_t buffer) const {
    return result_offset + (stride * (1 + (local_rank * buffers_per_rank) + buffer));
  }

  std::size_t local_ranks;
  std::size_t page;
  std::size_t result_offset;
  std::size_t stride;
  std::size_t buffers_per_rank;
  std::size_t total;
};

}  // namespace stepwell
