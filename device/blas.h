#pragma once

#include <cstdint>

#include "device/library.h"
#include "device/resources.h"

namespace stepwell {

// What the built-in model uses of cuBLAS 12 and 13.
namespace cublas {

inline constexpr int kSuccess = 0;
inline constexpr int kAllocFailed = 3;
inline constexpr int kPlain = 0;
inline constexpr int kTransposed = 1;

// Those that the driver can run, the newest first.
[[nodiscard]] std::vector<NvidiaLibrary::Name> names();

struct Library {
  template <typename... Parameters>
  using Call = NvidiaFunction<int(Parameters...)>;

  NvidiaLibrary library{names()};

  Call<void**> create{library, "cublasCreate_v2"};
  Call<void*> destroy{library, "cublasDestroy_v2"};
  Call<void*, int*> version{library, "cublasGetVersion_v2"};
  NvidiaFunction<const char*(int)> error_text{library, "cublasGetStatusString"};
  Call<void*, int, int, int, int, int, const float*, const float*, int, long long, const float*,
       int, long long, const float*, float*, int, long long, int>
      multiply{library, "cublasSgemmStridedBatched"};
};

// Throws kInvalid if it cannot be loaded.
[[nodiscard]] const Library& library();

}  // namespace cublas

// c = a times b for row-major matrices, `batches` times over. The a's follow one another without a
// gap, and so do the b's.
struct GpuProduct {
  const float* a = nullptr;  // [rows, depth]; stored as [depth, rows] if transposed
  const float* b = nullptr;  // [depth, columns]; stored as [columns, depth] if transposed
  float* c = nullptr;
  int rows = 0;
  int columns = 0;
  int depth = 0;
  bool a_transposed = false;
  bool b_transposed = false;
  int batches = 1;
  std::int64_t c_stride = 0;
};

// Works on the default stream. It uses neither TF32 nor atomics, so its results repeat bit for bit.
class Blas {
 public:
  explicit Blas(const Gpu& gpu);

  [[nodiscard]] int version() const { return version_; }
  void multiply(const GpuProduct& product) const;

 private:
  void check(const char* call, int result) const;

  Gpu gpu_;
  GpuHandle handle_;
  int version_ = 0;
};

}  // namespace stepwell
