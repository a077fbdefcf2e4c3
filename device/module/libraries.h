#pragma once

#include <dlfcn.h>

#include <string>

#include "device/cuda_api.h"

namespace stepwell {

// A library that only some jobs need. One that the process already has, such as PyTorch's NCCL, is
// shared.
class LateLibrary {
 public:
  LateLibrary(const char* title, const std::string& file)
      : title_(title), handle_(dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) failure_ = dlerror();
  }

  template <typename Function>
  Function find(const char* name) {
    void* const found = handle_ != nullptr ? dlsym(handle_, name) : nullptr;
    if (found == nullptr && failure_.empty()) failure_ = std::string("it is too old for ") + name;
    return reinterpret_cast<Function>(found);
  }

  [[nodiscard]] CudaStatus status() const {
    if (failure_.empty()) return {};
    return {CudaStatus::Kind::kAbsent, title_, failure_.c_str()};
  }

 private:
  const char* title_;
  void* handle_;
  std::string failure_;
};

// A member that is the function `symbol` of the member `library`, with the header's type.
// NOLINTBEGIN(bugprone-macro-parentheses): `member` is a declared name
#define STEPWELL_LATE(member, symbol) \
  decltype(&(symbol)) member = library.find<decltype(&(symbol))>(#symbol)
// NOLINTEND(bugprone-macro-parentheses)

[[nodiscard]] const NcclApi& nccl_calls();
[[nodiscard]] const BlasApi& blas_calls();

}  // namespace stepwell
