// The source of kernels.ptx. After a change to it or to what it includes, run scripts/make-ptx.
#include "device/kernels.h"
#include "device/mlp_kernels.h"

template <typename Kernel>
__device__ void run_items(const Kernel& kernel, std::size_t items) {
  const std::size_t threads = static_cast<std::size_t>(gridDim.x) * blockDim.x;
  std::size_t item = static_cast<std::size_t>(blockIdx.x) * blockDim.x + threadIdx.x;
#pragma unroll 1
  for (; item < items; item += threads) kernel(item);
}

#define KERNEL(name)                                                                \
  extern "C" __global__ void name(const stepwell::name kernel, std::size_t items) { \
    run_items(kernel, items);                                                       \
  }

KERNEL(AddTree)
KERNEL(Widen)
KERNEL(GatherRows)
KERNEL(AddBias)
KERNEL(CrossEntropy)
KERNEL(SumColumns)
KERNEL(ReluBackward)
KERNEL(SumSquares)
KERNEL(SgdUpdate)
KERNEL(AdamwUpdate)
