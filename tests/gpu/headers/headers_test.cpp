// stepwell's own declarations of NVIDIA's functions and constants, against NVIDIA's headers.
#include <cublas_v2.h>
#include <cuda.h>
#include <gtest/gtest.h>
#include <nccl.h>

#include <cstddef>
#include <string>
#include <type_traits>

#include "device/blas.h"
#include "device/driver.h"
#include "device/nccl.h"

namespace stepwell {
namespace {

template <typename Type>
constexpr bool kIsOpaque = !requires { sizeof(Type); };

// What the calling convention sees of a type.
template <typename Type>
std::string shape_of() {
  if constexpr (std::is_pointer_v<Type>) {
    using Target = std::remove_cv_t<std::remove_pointer_t<Type>>;
    if constexpr (std::is_void_v<Target> || kIsOpaque<Target>) {
      return "handle";
    } else if constexpr (std::is_same_v<Target, nccl::Config> ||
                         std::is_same_v<Target, ncclConfig_t>) {
      return "config";
    } else {
      return shape_of<Target>() + "*";
    }
  } else {
    const char* const kind = std::is_class_v<Type>            ? "struct"
                             : std::is_floating_point_v<Type> ? "float"
                                                              : "integer";
    return kind + std::to_string(sizeof(Type));
  }
}

template <typename Result, typename... Parameters>
std::string signature_of(Result (* /*function*/)(Parameters...)) {
  return (shape_of<Result>() + ... + (" " + shape_of<Parameters>()));
}

class Headers : public testing::Test {
 protected:
  template <typename Real, typename Signature>
  void compare(const NvidiaFunction<Signature>& ours, const char* symbol) {
    EXPECT_STREQ(ours.name, symbol);
    EXPECT_EQ(signature_of(ours.address), signature_of(Real{})) << symbol;
    ++compared;
  }

  int compared = 0;
};

// A header's macro turns the plain name into that of the current version.
#define TEXT_OF(name) #name
#define COMPARE(ours, theirs) compare<decltype(&(theirs))>(calls.ours, TEXT_OF(theirs))

TEST_F(Headers, TheDriversFunctions) {
  const cuda::Driver calls;
  COMPARE(version, cuDriverGetVersion);
  COMPARE(error_text, cuGetErrorString);
  COMPARE(init, cuInit);
  COMPARE(count, cuDeviceGetCount);
  COMPARE(device, cuDeviceGet);
  COMPARE(name, cuDeviceGetName);
  COMPARE(uuid, cuDeviceGetUuid_v2);
  COMPARE(attribute, cuDeviceGetAttribute);
  COMPARE(retain_context, cuDevicePrimaryCtxRetain);
  COMPARE(release_context, cuDevicePrimaryCtxRelease);
  COMPARE(set_context, cuCtxSetCurrent);
  COMPARE(context_id, cuCtxGetId);
  COMPARE(exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
  COMPARE(memory, cuMemGetInfo);
  COMPARE(pointer_attributes, cuPointerGetAttributes);
  COMPARE(allocate, cuMemAlloc);
  COMPARE(free, cuMemFree);
  COMPARE(pin, cuMemHostRegister);
  COMPARE(unpin, cuMemHostUnregister);
  COMPARE(copy, cuMemcpyAsync);
  COMPARE(fill, cuMemsetD8Async);
  COMPARE(create_stream, cuStreamCreateWithPriority);
  COMPARE(destroy_stream, cuStreamDestroy);
  COMPARE(is_capturing, cuStreamIsCapturing);
  COMPARE(await, cuStreamWaitEvent);
  COMPARE(create_event, cuEventCreate);
  COMPARE(destroy_event, cuEventDestroy);
  COMPARE(record, cuEventRecord);
  COMPARE(query, cuEventQuery);
  COMPARE(load_module, cuModuleLoadData);
  COMPARE(get_function, cuModuleGetFunction);
  COMPARE(launch, cuLaunchKernel);
  EXPECT_EQ(compared, calls.library.functions());
}

TEST_F(Headers, NcclsFunctions) {
  const nccl::Library calls;
  COMPARE(version, ncclGetVersion);
  COMPARE(error_text, ncclGetErrorString);
  COMPARE(last_error, ncclGetLastError);
  COMPARE(make_id, ncclGetUniqueId);
  COMPARE(join, ncclCommInitRankConfig);
  COMPARE(state, ncclCommGetAsyncError);
  COMPARE(finalize, ncclCommFinalize);
  COMPARE(destroy, ncclCommDestroy);
  COMPARE(abort, ncclCommAbort);
  COMPARE(group_start, ncclGroupStart);
  COMPARE(group_end, ncclGroupEnd);
  COMPARE(send, ncclSend);
  COMPARE(receive, ncclRecv);
  COMPARE(all_gather, ncclAllGather);
  COMPARE(all_reduce, ncclAllReduce);
  EXPECT_EQ(compared, calls.library.functions());
  EXPECT_TRUE(calls.library.path().empty() || calls.library.failure().empty());
}

TEST_F(Headers, CublassFunctions) {
  const cublas::Library calls;
  COMPARE(create, cublasCreate);
  COMPARE(destroy, cublasDestroy);
  COMPARE(version, cublasGetVersion);
  COMPARE(error_text, cublasGetStatusString);
  COMPARE(multiply, cublasSgemmStridedBatched);
  EXPECT_EQ(compared, calls.library.functions());
  EXPECT_TRUE(calls.library.path().empty() || calls.library.failure().empty());
}

TEST_F(Headers, NcclsConfigBeginsAsOurs) {
  const ncclConfig_t theirs = NCCL_CONFIG_INITIALIZER;
  const nccl::Config ours;
  EXPECT_EQ(offsetof(nccl::Config, size), offsetof(ncclConfig_t, size));
  EXPECT_EQ(offsetof(nccl::Config, magic), offsetof(ncclConfig_t, magic));
  EXPECT_EQ(offsetof(nccl::Config, version), offsetof(ncclConfig_t, version));
  EXPECT_EQ(offsetof(nccl::Config, blocking), offsetof(ncclConfig_t, blocking));
  EXPECT_EQ(offsetof(nccl::Config, cluster_size), offsetof(ncclConfig_t, cgaClusterSize));
  EXPECT_EQ(ours.size, offsetof(ncclConfig_t, minCTAs));
  EXPECT_EQ(ours.magic, theirs.magic);
  EXPECT_EQ(ours.version, unsigned{NCCL_VERSION(2, 14, 0)});
  EXPECT_EQ(ours.cluster_size, theirs.cgaClusterSize);
}

#define SAME(ours, theirs) static_assert(static_cast<int>(ours) == static_cast<int>(theirs))

SAME(cuda::kSuccess, CUDA_SUCCESS);
SAME(cuda::kInvalidValue, CUDA_ERROR_INVALID_VALUE);
SAME(cuda::kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
SAME(cuda::kNotInitialized, CUDA_ERROR_NOT_INITIALIZED);
SAME(cuda::kStubLibrary, CUDA_ERROR_STUB_LIBRARY);
SAME(cuda::kDeviceUnavailable, CUDA_ERROR_DEVICE_UNAVAILABLE);
SAME(cuda::kNoDevice, CUDA_ERROR_NO_DEVICE);
SAME(cuda::kInvalidContext, CUDA_ERROR_INVALID_CONTEXT);
SAME(cuda::kJitCompilerNotFound, CUDA_ERROR_JIT_COMPILER_NOT_FOUND);
SAME(cuda::kJitCompilationDisabled, CUDA_ERROR_JIT_COMPILATION_DISABLED);
SAME(cuda::kOperatingSystem, CUDA_ERROR_OPERATING_SYSTEM);
SAME(cuda::kNotReady, CUDA_ERROR_NOT_READY);
SAME(cuda::kNotPermitted, CUDA_ERROR_NOT_PERMITTED);
SAME(cuda::kNotSupported, CUDA_ERROR_NOT_SUPPORTED);
SAME(cuda::kSystemNotReady, CUDA_ERROR_SYSTEM_NOT_READY);
SAME(cuda::kSystemDriverMismatch, CUDA_ERROR_SYSTEM_DRIVER_MISMATCH);
SAME(cuda::kCompatNotSupportedOnDevice, CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE);
SAME(cuda::kStreamCaptureImplicit, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
SAME(cuda::kComputeCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
SAME(cuda::kComputeCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
SAME(cuda::kPointerMemoryType, CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
SAME(cuda::kPointerIsManaged, CU_POINTER_ATTRIBUTE_IS_MANAGED);
SAME(cuda::kPointerDeviceOrdinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
SAME(cuda::kMemoryTypeDevice, CU_MEMORYTYPE_DEVICE);
SAME(cuda::kStreamNonBlocking, CU_STREAM_NON_BLOCKING);
SAME(cuda::kEventDisableTiming, CU_EVENT_DISABLE_TIMING);
SAME(cuda::kCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
SAME(cuda::kCaptureStatusNone, CU_STREAM_CAPTURE_STATUS_NONE);

SAME(nccl::kSuccess, ncclSuccess);
SAME(nccl::kInProgress, ncclInProgress);
SAME(nccl::kFloat16, ncclFloat16);
SAME(nccl::kFloat32, ncclFloat32);
SAME(nccl::kBfloat16, ncclBfloat16);
SAME(nccl::kSum, ncclSum);

SAME(cublas::kSuccess, CUBLAS_STATUS_SUCCESS);
SAME(cublas::kAllocFailed, CUBLAS_STATUS_ALLOC_FAILED);
SAME(cublas::kPlain, CUBLAS_OP_N);
SAME(cublas::kTransposed, CUBLAS_OP_T);

}  // namespace
}  // namespace stepwell
