#pragma once

#include "device/resources.h"
#include "transport/sum/sums.h"

namespace stepwell {

struct GpuTransfer {
  std::span<float> values;
  int peer = 0;
};

// Moves values between the GPUs of all ranks. Each transfer comes after the work already on
// `stream()`, and before what is added to it later. After a throw it can only be destroyed.
class GpuNetwork {
 public:
  virtual ~GpuNetwork() = default;

  // Never the caller's, which could be one that means another stream on NCCL's threads.
  [[nodiscard]] virtual GpuStream stream() const = 0;

  // Whether transfers run in the background, and `all_reduce` takes other types than kF32.
  [[nodiscard]] virtual bool runs_on_gpu() const = 0;

  // Between two ranks, transfers match in order. None is empty.
  virtual void exchange(std::span<const GpuTransfer> sends, std::span<const GpuTransfer> receives,
                        const Poll& poll) = 0;

  // Rank r gives the `each` values from `all + r * each` on, and gets the rest.
  virtual void all_gather(float* all, std::size_t each, const Poll& poll) = 0;

  // In place, in an order of the library's choosing.
  virtual void all_reduce(void* values, std::size_t count, DType dtype, const Poll& poll) = 0;

  // Until all that is on the stream is done.
  virtual void wait(const Poll& poll) = 0;

  virtual void abandon() noexcept = 0;
};

// The ranks that take part in a sum.
struct GpuRanks {
  int rank = 0;
  int size = 1;
  Gather gather;
};

// A collective. Throws kInvalid, on all ranks, if some share a GPU. Or if there is no NCCL.
[[nodiscard]] std::unique_ptr<GpuNetwork> make_nccl_network(const Gpu& gpu, const GpuRanks& ranks,
                                                            const Poll& poll);

// Copies through pinned host memory, and sends that over `network`.
[[nodiscard]] std::unique_ptr<GpuNetwork> make_staged_network(const Gpu& gpu, const GpuRanks& ranks,
                                                              std::unique_ptr<Network> network);

}  // namespace stepwell
