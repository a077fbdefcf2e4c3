#include <cublas_v2.h>

#include "device/module/libraries.h"

namespace stepwell {
namespace {

struct BlasFunctions {
  LateLibrary library{"cuBLAS", "libcublas.so." + std::to_string(CUBLAS_VER_MAJOR)};
  STEPWELL_LATE(create, cublasCreate_v2);
  STEPWELL_LATE(destroy, cublasDestroy_v2);
  STEPWELL_LATE(get_version, cublasGetVersion_v2);
  STEPWELL_LATE(get_status_string, cublasGetStatusString);
  STEPWELL_LATE(multiply, cublasSgemmStridedBatched);
};

// A new handle uses neither TF32 nor atomics, so on one stream its results repeat bit for bit.
class BlasCalls final : public BlasApi {
 public:
  CudaStatus create(void*& handle, int& version) const override {
    const CudaStatus loaded = blas_.library.status();
    if (loaded.kind != CudaStatus::Kind::kDone) return loaded;
    cublasHandle_t made = nullptr;
    cublasStatus_t result = blas_.create(&made);
    if (result == CUBLAS_STATUS_SUCCESS) result = blas_.get_version(made, &version);
    handle = made;
    return status("cublasCreate", result);
  }

  CudaStatus destroy(void* handle) const override {
    return status("cublasDestroy", blas_.destroy(static_cast<cublasHandle_t>(handle)));
  }

  // cuBLAS is column-major, where the same memory is the transpose. So it is asked for b times a.
  CudaStatus multiply(void* handle, const GpuProduct& p) const override {
    const float one = 1;
    const float zero = 0;
    const auto operation = [](bool transposed) { return transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    const long long depth = p.depth;
    return status("cublasSgemmStridedBatched",
                  blas_.multiply(static_cast<cublasHandle_t>(handle), operation(p.b_transposed),
                                 operation(p.a_transposed), p.columns, p.rows, p.depth, &one, p.b,
                                 p.b_transposed ? p.depth : p.columns, depth * p.columns, p.a,
                                 p.a_transposed ? p.rows : p.depth, depth * p.rows, &zero, p.c,
                                 p.columns, p.c_stride, p.batches));
  }

 private:
  CudaStatus status(const char* call, cublasStatus_t result) const {
    if (result == CUBLAS_STATUS_SUCCESS) return {};
    return {result == CUBLAS_STATUS_ALLOC_FAILED ? CudaStatus::Kind::kNoMemory
                                                 : CudaStatus::Kind::kFailed,
            call, blas_.get_status_string(result)};
  }

  BlasFunctions blas_;
};

}  // namespace

const BlasApi& blas_calls() {
  static const auto* const calls = new BlasCalls;
  return *calls;
}

}  // namespace stepwell
