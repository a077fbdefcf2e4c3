#pragma once

#include <cuda_runtime_api.h>

#include <vector>

namespace stepwell {

// A kernel whose parameters are its struct and the number of items.
struct NamedKernel {
  const char* name;
  const void* function;
};

[[nodiscard]] const std::vector<NamedKernel>& all_kernels();

}  // namespace stepwell
