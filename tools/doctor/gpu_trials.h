#pragma once

#include "base/interruption.h"
#include "transport/gpu/gpu_network.h"

// Work on a GPU whose result is known. Both throw kFailed if they get another.
namespace stepwell {

struct RoundTrip {
  Duration save{0};
  Duration restore{0};
};

// A tensor of `size` bytes, through a run in TMPDIR. `patience` is for each copy by the test
// itself.
[[nodiscard]] RoundTrip save_and_restore(const Gpu& gpu, std::size_t size, Duration patience,
                                         const Interruption& interruption);

// An exact sum, over NCCL if there are several ranks.
void sum_known_lanes(const Gpu& gpu, const GpuRanks& ranks, const Poll& poll);

}  // namespace stepwell
