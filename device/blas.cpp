#include "device/blas.h"

#include "base/error.h"
#include "base/machine.h"

namespace stepwell {

std::vector<NvidiaLibrary::Name> cublas::names() {
  std::vector<NvidiaLibrary::Name> found{{"libcublas.so.13", "nvidia/cu13/lib"},
                                         {"libcublas.so.12", "nvidia/cublas/lib"}};
  if (driver_version() / 1000 == 12) found.erase(found.begin());
  return found;
}

const cublas::Library& cublas::library() {
  static const Library* const calls = [] {
    auto loaded = std::make_unique<Library>();
    if (loaded->library.failure().empty()) return loaded.release();
    throw invalid(
        "cannot load cuBLAS on {}, which the built-in model needs: {}. Install PyTorch for CUDA "
        "beside stepwell, or put cuBLAS's folder on LD_LIBRARY_PATH",
        host_name(), loaded->library.failure());
  }();
  return *calls;
}

Blas::Blas(const Gpu& gpu) : gpu_(gpu) {
  const cublas::Library& calls = cublas::library();
  void* handle = nullptr;
  gpu.use();
  const int result = calls.create(&handle);
  // It can report a lack of memory as "not initialized".
  if (result != cublas::kSuccess && result != cublas::kAllocFailed) {
    throw invalid("cuBLAS does not start on {}: {}. The GPU may have too little memory left",
                  gpu.name(), calls.error_text(result));
  }
  check("cublasCreate", result);
  handle_ = {handle, [gpu, &calls](void* owned) {
               if (gpu.use_quietly()) calls.destroy(owned);
             }};
  check(calls.version.name, calls.version(handle, &version_));
}

// cuBLAS is column-major, where the same memory is the transpose. So it is asked for b times a.
void Blas::multiply(const GpuProduct& product) const {
  const auto& [a, b, c, rows, columns, depth, a_transposed, b_transposed, batches, c_stride] =
      product;
  const float one = 1;
  const float zero = 0;
  const long long long_depth = depth;
  const auto& call = cublas::library().multiply;
  gpu_.use();
  check(call.name,
        call(handle_.get(), b_transposed ? cublas::kTransposed : cublas::kPlain,
             a_transposed ? cublas::kTransposed : cublas::kPlain, columns, rows, depth, &one, b,
             b_transposed ? depth : columns, long_depth * columns, a, a_transposed ? rows : depth,
             long_depth * rows, &zero, c, columns, c_stride, batches));
}

void Blas::check(const char* call, int result) const {
  if (result == cublas::kSuccess) return;
  if (result == cublas::kAllocFailed) {
    throw invalid("{} has too little memory ({} failed). Free some, or make the model smaller",
                  gpu_.name(), call);
  }
  throw make_error(ErrorCode::kFailed,
                   "{} failed on {}: {}. Look for an Xid error in that host's kernel log, then "
                   "start the job again to resume",
                   call, gpu_.name(), cublas::library().error_text(result));
}

}  // namespace stepwell
