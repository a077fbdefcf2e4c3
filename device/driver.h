#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "device/gpu.h"
#include "device/library.h"

// What stepwell uses of CUDA's driver API. The runtime API lies on top of it, so the streams, the
// memory and the current device of a framework are valid here, whichever CUDA it was built for.
namespace stepwell::cuda {

using Address = std::uintptr_t;
using Uuid = std::array<char, 16>;

enum Result : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kStubLibrary = 34,
  kDeviceUnavailable = 46,
  kNoDevice = 100,
  kInvalidContext = 201,
  kJitCompilerNotFound = 221,
  kJitCompilationDisabled = 223,
  kOperatingSystem = 304,
  kNotReady = 600,
  kNotPermitted = 800,
  kNotSupported = 801,
  kSystemNotReady = 802,
  kSystemDriverMismatch = 803,
  kCompatNotSupportedOnDevice = 804,
  kStreamCaptureImplicit = 906,
};

inline constexpr int kComputeCapabilityMajor = 75;
inline constexpr int kComputeCapabilityMinor = 76;
inline constexpr int kPointerMemoryType = 2;
inline constexpr int kPointerIsManaged = 8;
inline constexpr int kPointerDeviceOrdinal = 9;
inline constexpr unsigned kMemoryTypeDevice = 2;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr int kCaptureModeRelaxed = 2;
inline constexpr int kCaptureStatusNone = 0;

// A name without its _v2 is an older function with other parameters. Without _ptsz, the null stream
// is the legacy one.
struct Driver {
  template <typename... Parameters>
  using Call = NvidiaFunction<int(Parameters...)>;

  NvidiaLibrary library{{{"libcuda.so.1"}}};

  Call<int*> version{library, "cuDriverGetVersion"};
  Call<int, const char**> error_text{library, "cuGetErrorString"};
  Call<unsigned> init{library, "cuInit"};
  Call<int*> count{library, "cuDeviceGetCount"};
  Call<int*, int> device{library, "cuDeviceGet"};
  Call<char*, int, int> name{library, "cuDeviceGetName"};
  Call<Uuid*, int> uuid{library, "cuDeviceGetUuid_v2"};
  Call<int*, int, int> attribute{library, "cuDeviceGetAttribute"};

  Call<void**, int> retain_context{library, "cuDevicePrimaryCtxRetain"};
  Call<int> release_context{library, "cuDevicePrimaryCtxRelease_v2"};
  Call<void*> set_context{library, "cuCtxSetCurrent"};
  Call<void*, unsigned long long*> context_id{library, "cuCtxGetId"};
  Call<int*> exchange_capture_mode{library, "cuThreadExchangeStreamCaptureMode"};

  Call<std::size_t*, std::size_t*> memory{library, "cuMemGetInfo_v2"};
  Call<unsigned, int*, void**, Address> pointer_attributes{library, "cuPointerGetAttributes"};
  Call<Address*, std::size_t> allocate{library, "cuMemAlloc_v2"};
  Call<Address> free{library, "cuMemFree_v2"};
  Call<void*, std::size_t, unsigned> pin{library, "cuMemHostRegister_v2"};
  Call<void*> unpin{library, "cuMemHostUnregister"};
  Call<Address, Address, std::size_t, void*> copy{library, "cuMemcpyAsync"};
  Call<Address, unsigned char, std::size_t, void*> fill{library, "cuMemsetD8Async"};

  Call<void**, unsigned, int> create_stream{library, "cuStreamCreateWithPriority"};
  Call<void*> destroy_stream{library, "cuStreamDestroy_v2"};
  Call<void*, int*> is_capturing{library, "cuStreamIsCapturing"};
  Call<void*, void*, unsigned> await{library, "cuStreamWaitEvent"};
  Call<void**, unsigned> create_event{library, "cuEventCreate"};
  Call<void*> destroy_event{library, "cuEventDestroy_v2"};
  Call<void*, void*> record{library, "cuEventRecord"};
  Call<void*> query{library, "cuEventQuery"};

  Call<void**, const void*> load_module{library, "cuModuleLoadData"};
  Call<void**, void*, const char*> get_function{library, "cuModuleGetFunction"};
  Call<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,
       void**>
      launch{library, "cuLaunchKernel"};
};

// Its functions may be called once `count_gpus` has returned.
[[nodiscard]] const Driver& driver();

// The driver's words for a result, and its number.
[[nodiscard]] std::string describe(int result);

// kFailed: it may pass, or be this host's alone, so another start or another host is worth a try.
[[nodiscard]] Error host_failure(const std::string& what, int result);

// Throws kInvalid for a lack of memory, and any other failure as the host's.
void check(const Gpu& gpu, const char* call, int result);

// In the default mode, a query or an allocation on any thread ruins a graph that the program is
// capturing.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().exchange_capture_mode(&mode_); }
  ~RelaxedCapture() { driver().exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  int mode_ = kCaptureModeRelaxed;
};

// Calls a function of the driver for `gpu`, from any thread.
template <typename Function, typename... Arguments>
[[nodiscard]] int attempt(const Gpu& gpu, const Function& function, Arguments... arguments) {
  gpu.use();
  const RelaxedCapture relaxed;
  return function(arguments...);
}

template <typename Function, typename... Arguments>
void call(const Gpu& gpu, const Function& function, Arguments... arguments) {
  check(gpu, function.name, attempt(gpu, function, arguments...));
}

[[nodiscard]] inline Address address_of(const void* memory) {
  return reinterpret_cast<Address>(memory);
}

}  // namespace stepwell::cuda
