#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>

#include "device/module/kernels.h"
#include "device/module/libraries.h"

namespace stepwell {
namespace {

CudaStatus::Kind kind_of(cudaError_t code) {
  using Kind = CudaStatus::Kind;
  switch (code) {
    case cudaErrorNotReady:
      return Kind::kPending;
    case cudaErrorMemoryAllocation:
      return Kind::kNoMemory;
    case cudaErrorNoDevice:
      return Kind::kNoGpu;
    case cudaErrorInsufficientDriver:
      return Kind::kOldDriver;
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorUnsupportedPtxVersion:
      return Kind::kNoKernels;
    default:
      return Kind::kFailed;
  }
}

CudaStatus status_of(const char* call, cudaError_t code) {
  if (code == cudaSuccess) return {};
  // Or the caller's framework, which may share this runtime, would take it for an error of its own.
  cudaGetLastError();
  return {kind_of(code), call, cudaGetErrorString(code)};
}

#define STEPWELL_CUDA_CALL(function, ...) status_of(#function, function(__VA_ARGS__))

cudaStream_t as_stream(GpuStream stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t as_event(void* event) { return static_cast<cudaEvent_t>(event); }

class Runtime final : public CudaApi {
 public:
  [[nodiscard]] int runtime_version() const override { return CUDART_VERSION; }

  [[nodiscard]] int driver_version() const override {
    int version = 0;
    STEPWELL_CUDA_CALL(cudaDriverGetVersion, &version);
    return version;
  }

  CudaStatus count(int& gpus) const override {
    return STEPWELL_CUDA_CALL(cudaGetDeviceCount, &gpus);
  }

  CudaStatus use(int gpu) const override { return STEPWELL_CUDA_CALL(cudaSetDevice, gpu); }

  CudaStatus describe(int gpu, GpuFacts& facts) const override {
    cudaDeviceProp properties{};
    const CudaStatus status = STEPWELL_CUDA_CALL(cudaGetDeviceProperties, &properties, gpu);
    static_assert(sizeof properties.name < sizeof facts.name);
    static_assert(sizeof properties.uuid.bytes == sizeof facts.uuid);
    std::ranges::copy(properties.name, facts.name.begin());
    std::ranges::copy(properties.uuid.bytes, facts.uuid.begin());
    facts.major = properties.major;
    facts.minor = properties.minor;
    return status;
  }

  CudaStatus memory(std::size_t& free, std::size_t& total) const override {
    return STEPWELL_CUDA_CALL(cudaMemGetInfo, &free, &total);
  }

  CudaStatus owner(const void* address, int& gpu) const override {
    cudaPointerAttributes found{};
    const CudaStatus status = STEPWELL_CUDA_CALL(cudaPointerGetAttributes, &found, address);
    const bool on_gpu = found.type == cudaMemoryTypeDevice || found.type == cudaMemoryTypeManaged;
    gpu = on_gpu ? found.device : -1;
    return status;
  }

  CudaStatus allocate(void*& memory, std::size_t bytes) const override {
    return STEPWELL_CUDA_CALL(cudaMalloc, &memory, bytes);
  }

  CudaStatus free(void* memory) const override { return STEPWELL_CUDA_CALL(cudaFree, memory); }

  CudaStatus pin(void* memory, std::size_t bytes) const override {
    return STEPWELL_CUDA_CALL(cudaHostRegister, memory, bytes, cudaHostRegisterDefault);
  }

  CudaStatus unpin(void* memory) const override {
    return STEPWELL_CUDA_CALL(cudaHostUnregister, memory);
  }

  CudaStatus create_stream(GpuStream& stream) const override {
    constexpr int kFirst = -100;  // CUDA clamps it to the highest priority that the GPU has
    cudaStream_t made = nullptr;
    const CudaStatus status =
        STEPWELL_CUDA_CALL(cudaStreamCreateWithPriority, &made, cudaStreamNonBlocking, kFirst);
    stream = made;
    return status;
  }

  CudaStatus destroy_stream(GpuStream stream) const override {
    return STEPWELL_CUDA_CALL(cudaStreamDestroy, as_stream(stream));
  }

  CudaStatus create_event(void*& event) const override {
    cudaEvent_t made = nullptr;
    const CudaStatus status =
        STEPWELL_CUDA_CALL(cudaEventCreateWithFlags, &made, cudaEventDisableTiming);
    event = made;
    return status;
  }

  CudaStatus destroy_event(void* event) const override {
    return STEPWELL_CUDA_CALL(cudaEventDestroy, as_event(event));
  }

  // In the default mode, a query from any thread ruins a graph that the caller is capturing.
  CudaStatus query(void* event) const override {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const CudaStatus status = STEPWELL_CUDA_CALL(cudaEventQuery, as_event(event));
    cudaThreadExchangeStreamCaptureMode(&mode);
    return status;
  }

  CudaStatus load_kernels() const override {
    for (const NamedKernel& kernel : all_kernels()) {
      cudaFuncAttributes ignored{};
      const CudaStatus status =
          STEPWELL_CUDA_CALL(cudaFuncGetAttributes, &ignored, kernel.function);
      if (status.kind != CudaStatus::Kind::kDone) return status;
    }
    return {};
  }

  CudaStatus record(void* event, GpuStream stream) const override {
    return STEPWELL_CUDA_CALL(cudaEventRecord, as_event(event), as_stream(stream));
  }

  CudaStatus await(void* event, GpuStream stream) const override {
    return STEPWELL_CUDA_CALL(cudaStreamWaitEvent, as_stream(stream), as_event(event),
                              cudaEventWaitDefault);
  }

  CudaStatus copy(void* to, const void* from, std::size_t bytes, GpuStream stream) const override {
    return STEPWELL_CUDA_CALL(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDefault,
                              as_stream(stream));
  }

  CudaStatus clear(void* memory, std::size_t bytes, GpuStream stream) const override {
    return STEPWELL_CUDA_CALL(cudaMemsetAsync, memory, 0, bytes, as_stream(stream));
  }

  CudaStatus launch(const char* name, const void* kernel, std::size_t items,
                    GpuStream stream) const override {
    constexpr unsigned kThreads = 256;
    constexpr std::size_t kMostBlocks = 65535;  // past that, a thread takes several items
    for (const NamedKernel& known : all_kernels()) {
      if (std::strcmp(known.name, name) != 0) continue;
      const auto blocks =
          static_cast<unsigned>(std::min((items + kThreads - 1) / kThreads, kMostBlocks));
      std::array<void*, 2> arguments{const_cast<void*>(kernel), &items};
      return status_of(name, cudaLaunchKernel(known.function, dim3(blocks), dim3(kThreads),
                                              arguments.data(), 0, as_stream(stream)));
    }
    return {CudaStatus::Kind::kFailed, name, "the CUDA module has no such kernel"};
  }

  [[nodiscard]] const NcclApi* nccl() const override {
#ifdef STEPWELL_NCCL
    return &nccl_calls();
#else
    return nullptr;
#endif
  }

  [[nodiscard]] const BlasApi& blas() const override { return blas_calls(); }
};

}  // namespace
}  // namespace stepwell

const char* stepwell_cuda_version() { return STEPWELL_VERSION; }

const stepwell::CudaApi* stepwell_cuda_api() {
  static const stepwell::Runtime runtime;
  return &runtime;
}
