#include "device/nccl.h"

#include <memory>

#include "base/error.h"
#include "base/machine.h"

namespace stepwell::nccl {

const Library& library() {
  // Never destroyed. After a failure it is looked for again: PyTorch may have loaded it since.
  static const Library* const calls = [] {
    auto loaded = std::make_unique<Library>();
    if (loaded->library.failure().empty()) return loaded.release();
    throw invalid(
        "cannot load NCCL on {}: {}. Install PyTorch for CUDA beside stepwell, or put the folder "
        "of libnccl.so.2 (2.14 or later) on LD_LIBRARY_PATH; `transport: mpi` needs no NCCL",
        host_name(), loaded->library.failure());
  }();
  return *calls;
}

std::string version() {
  int number = 0;
  library().version(&number);
  return fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

}  // namespace stepwell::nccl
