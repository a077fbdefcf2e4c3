#include "transport/gpu/gpu_sums.h"

#include "base/error.h"
#include "device/kernels.h"

namespace stepwell {

GpuSum::GpuSum(const GpuSumSetup& setup, std::unique_ptr<GpuNetwork> gpu_network)
    : options(setup.options),
      rank(setup.ranks.rank),
      ranks(setup.ranks.size),
      gpu(options.device),
      network(std::move(gpu_network)),
      caller_(setup.caller),
      handed_over_(gpu) {
  STEPWELL_CHECK((network != nullptr) == (ranks > 1));
}

GpuBuffer GpuSum::allocate(std::size_t bytes) const { return {gpu, bytes, "the gradients"}; }

Lane GpuSum::lane_in(const GpuBuffer& buffer, int index, bool accumulate) const {
  const std::span<float> floats =
      narrow() ? std::span<float>() : std::span(buffer.data(), options.count);
  return {index, floats, accumulate, buffer.data<void>()};
}

void GpuSum::widen(const GpuBuffer& from, float* to, GpuStream stream) const {
  gpu.launch(Widen{from.data<std::uint16_t>(), to, options.dtype == DType::kBF16}, options.count,
             stream);
}

void GpuSum::hand_over() {
  handed_over_.record(caller());
  handed_over_.hold_back(network->stream());
}

void GpuSum::await_lanes(const Poll& poll) {
  hand_over();
  handed_over_.wait_up_to(GpuEvent::kLocalLimit, poll);
}

std::unique_ptr<GradientSum> make_gpu_sum(const GpuSumSetup& setup, std::unique_ptr<Network> mpi,
                                          const LaneSplit& first_split, const Poll& poll) {
  const GradientOptions& options = setup.options;
  if (setup.ranks.size > 1) check_ranks_agree(options, setup.ranks.gather);
  check_gradient_options(options);
  const Gpu gpu(options.device);
  gpu.load_kernels();

  std::unique_ptr<GpuNetwork> network;
  if (setup.ranks.size > 1 && options.transport == GpuTransport::kNccl) {
    network = make_nccl_network(gpu, setup.ranks, poll);
  } else if (setup.ranks.size > 1) {
    if (!mpi) {
      throw invalid(
          "`transport: mpi` needs ranks that mpirun or srun started; use one of them, or NCCL");
    }
    network = make_staged_network(gpu, setup.ranks, std::move(mpi));
  }
  auto sum = options.reduce == Reduce::kExact ? make_gpu_exact_sum(setup, std::move(network))
                                              : make_gpu_fast_sum(setup, std::move(network));
  sum->begin_step(first_split, poll);
  while (const std::optional<Lane> lane = sum->next_lane()) {
    gpu.clear(lane->data, options.count * dtype_bits(options.dtype) / 8, *setup.caller);
  }
  (void)sum->finish(poll);
  // The caller may begin on another stream.
  GpuEvent done(gpu);
  done.record(*setup.caller);
  done.wait_up_to(GpuEvent::kLocalLimit, poll);
  return sum;
}

}  // namespace stepwell
