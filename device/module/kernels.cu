#include "device/kernels.h"
#include "device/mlp_kernels.h"
#include "device/module/kernels.h"

namespace stepwell {

template <typename Kernel>
__global__ void run_items(const Kernel kernel, std::size_t items) {
  const std::size_t threads = static_cast<std::size_t>(gridDim.x) * blockDim.x;
  std::size_t item = static_cast<std::size_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  for (; item < items; item += threads) kernel(item);
}

template <typename... Kernels>
std::vector<NamedKernel> name_kernels() {
  return {{Kernels::kName, reinterpret_cast<const void*>(&run_items<Kernels>)}...};
}

const std::vector<NamedKernel>& all_kernels() {
  static const std::vector<NamedKernel> kernels =
      name_kernels<AddTree, Widen, GatherRows, AddBias, CrossEntropy, SumColumns, ReluBackward,
                   SumSquares, SgdUpdate, AdamwUpdate>();
  return kernels;
}

}  // namespace stepwell
