#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <sstream>

#include "base/bytes.h"
#include "tests/gpu/stand_in/machine.h"

namespace stand_in {
namespace {

constexpr std::size_t kPage = 4096;
constexpr CUdevice kFirstDevice = 100;

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// One recording of an event.
struct Mark {
  std::shared_ptr<Stream> stream;
  bool reached = false;
  bool asked = false;

  bool advance() { return reached || stream->run(reached); }
};

struct Event {
  int gpu = 0;
  std::shared_ptr<Mark> mark{};
};

Event& event_of(CUevent handle) { return *reinterpret_cast<Event*>(handle); }
std::byte* bytes_at(CUdeviceptr address) { return std::bit_cast<std::byte*>(address); }

// Runs `body(machine, lock)` unless the call is to fail.
template <typename Body>
CUresult enter_without_context(const char* name, const Body& body,
                               CUresult injected = CUDA_ERROR_UNKNOWN) {
  Machine& m = machine();
  // The mutex may have been held at a fork.
  if (m.started_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  std::unique_lock lock(m.mutex);
  if (m.fails(name)) {
    const int result = m.failures.at(name).result;
    return result != 0 ? static_cast<CUresult>(result) : injected;
  }
  if constexpr (std::is_void_v<decltype(body(m, lock))>) {
    body(m, lock);
    return CUDA_SUCCESS;
  } else {
    return body(m, lock);
  }
}

template <typename Body>
CUresult enter(const char* name, const Body& body, CUresult injected = CUDA_ERROR_UNKNOWN) {
  if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) {
    misuse(name + std::string(" could ruin a graph that another thread is capturing"));
  }
  const CUresult usable = enter_without_context("any", [](Machine& m, auto&) {
    if (m.contexts.at(current_gpu()).id == 0) return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    return m.crashed ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
  });
  return usable != CUDA_SUCCESS ? usable : enter_without_context(name, body, injected);
}

int driver_version() { return static_cast<int>(setting("STAND_IN_DRIVER", CUDA_VERSION)); }
int capability() { return static_cast<int>(setting("STAND_IN_CAPABILITY", 90)); }
std::size_t capacity() { return setting("STAND_IN_MEMORY", 8 * stepwell::kGiB); }

std::size_t bytes_free(const Machine& m) {
  return m.contexts.at(current_gpu()).capacity.value_or(capacity()) - m.bytes_in_use(current_gpu());
}

std::size_t span_of(std::size_t size) { return stepwell::round_up(size, kPage) + kPage; }

// How far into its pages an allocation's backing starts, so that it ends at the guard page.
std::size_t lead_of(std::size_t size) {
  return span_of(size) - kPage - stepwell::round_up(size, 8);
}

std::byte* map_untouchable(std::size_t size) {
  void* const pages = mmap(nullptr, span_of(size), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) misuse("more memory than this host has");
  return static_cast<std::byte*>(pages);
}

// How many bytes from `address` on lie in one of the ranges.
std::size_t room_in(const std::map<std::byte*, std::size_t>& ranges, std::byte* address) {
  const auto next = ranges.upper_bound(address);
  if (next == ranges.begin()) return 0;
  const std::byte* const end = std::prev(next)->first + std::prev(next)->second;
  return address < end ? end - address : 0;
}

// Null if it runs out of its pinned range, which CUDA refuses.
std::byte* side_of_copy(const Machine& m, CUdeviceptr address, std::size_t size) {
  std::byte* const first = bytes_at(address);
  if (m.find(first) != nullptr) return m.resolve_bytes(first, size);
  if (const std::size_t room = room_in(m.pinned, first)) return size <= room ? first : nullptr;
  if (room_in(m.refused, first) == 0) misuse("a background copy of host memory that is not pinned");
  return first;
}

// What a driver checks before it compiles PTX. CUDA 12.0 has version 8.0, and 13.0 has 9.0.
CUresult check_ptx(const char* ptx) {
  const char* const header = std::strstr(ptx, "\n.version");
  std::istringstream words(header != nullptr ? std::string(header, 40) : "");
  double version = 0;
  int target = 0;
  std::string word;
  words >> word >> version >> word;
  if (!(words.ignore(4) >> target)) return CUDA_ERROR_INVALID_PTX;
  if (std::lround(10 * version) >
      (10 * (driver_version() / 1000 - 4)) + (driver_version() % 1000 / 10)) {
    return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  }
  if (target > capability()) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  return setting("CUDA_DISABLE_PTX_JIT", 0) != 0 ? CUDA_ERROR_JIT_COMPILATION_DISABLED
                                                 : CUDA_SUCCESS;
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

// cuda.h gives these their versions, so an older name is not found.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access" : "an injected error";
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = driver_version();
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned /*flags*/) {
  pid_t nobody = 0;
  machine().started_in.compare_exchange_strong(nobody, getpid());
  return enter_without_context(__func__, [](Machine& m, auto&) {
    return m.visible.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
  });
}

CUresult cuDeviceGetCount(int* count) {
  return enter_without_context(
      __func__, [&](Machine& m, auto&) { *count = static_cast<int>(m.visible.size()); });
}

// A device is a handle, and need not be its number.
CUresult cuDeviceGet(CUdevice* device, int gpu) {
  *device = kFirstDevice + gpu;
  return gpu >= 0 && gpu < std::ssize(machine().visible) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  std::snprintf(name, size, "Stand-in");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  *uuid = {};
  uuid->bytes[7] = static_cast<char>(machine().visible.at(device - kFirstDevice));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  const bool major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  if (!major && attribute != CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) misuse(__func__);
  *value = major ? capability() / 10 : capability() % 10;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  const auto retain = [&](Machine& m, auto&) {
    const int gpu = device - kFirstDevice;
    Context& context = m.contexts.try_emplace(gpu, Context{gpu}).first->second;
    ++context.references;
    if (context.id == 0) context.id = ++m.counts["contexts"];
    *handle = reinterpret_cast<CUcontext>(&context);
  };
  return enter_without_context(__func__, retain, CUDA_ERROR_DEVICE_UNAVAILABLE);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return enter_without_context(__func__, [&](Machine& m, auto&) {
    if (--m.contexts.at(device - kFirstDevice).references < 1) misuse("destroying the context");
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return enter_without_context(
      __func__, [&](Machine&, auto&) { set_current_gpu(reinterpret_cast<Context*>(handle)->gpu); });
}

CUresult cuCtxGetId(CUcontext handle, unsigned long long* id) {
  return enter(__func__, [&](Machine&, auto&) { *id = reinterpret_cast<Context*>(handle)->id; });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return enter(__func__, [&](Machine& m, auto&) {
    *total = capacity();
    *free = bytes_free(m);
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** answers,
                                CUdeviceptr address) {
  return enter(__func__, [&](Machine& m, auto&) {
    const auto* const found = m.find(bytes_at(address));
    for (unsigned i = 0; i < count; ++i) {
      int& answer = *static_cast<int*>(answers[i]);
      answer = 0;
      if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
        if (room_in(m.pinned, bytes_at(address)) > 0) answer = CU_MEMORYTYPE_HOST;
        if (found != nullptr) answer = CU_MEMORYTYPE_DEVICE;
      } else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
        if (found != nullptr) answer = found->second.gpu;
      } else if (attributes[i] != CU_POINTER_ATTRIBUTE_IS_MANAGED) {
        misuse("an attribute that memory from cuMemMap may lack");
      }
    }
  });
}

CUresult cuMemAlloc(CUdeviceptr* memory, size_t size) {
  const auto allocate = [&](Machine& m, auto&) {
    if (size > bytes_free(m) || m.full) return CUDA_ERROR_OUT_OF_MEMORY;
    std::byte* const pages = map_untouchable(size);
    mprotect(pages, span_of(size) - kPage, PROT_READ | PROT_WRITE);
    std::memset(pages, 0xff, span_of(size) - kPage);
    std::byte* const address = map_untouchable(size);
    m.allocations[address] = {size, current_gpu(), pages + lead_of(size)};
    *memory = std::bit_cast<CUdeviceptr>(address);
    return CUDA_SUCCESS;
  };
  return enter(__func__, allocate, CUDA_ERROR_OUT_OF_MEMORY);
}

CUresult cuMemFree(CUdeviceptr memory) {
  return enter(__func__, [&](Machine& m, auto& lock) {
    m.drain(lock);
    const auto entry = m.allocations.extract(bytes_at(memory));
    if (entry.empty()) misuse("freeing what was not allocated");
    const std::size_t size = entry.mapped().size;
    munmap(entry.mapped().backing - lead_of(size), span_of(size));
    munmap(bytes_at(memory), span_of(size));
  });
}

CUresult cuMemHostRegister(void* memory, size_t size, unsigned /*flags*/) {
  auto* const first = static_cast<std::byte*>(memory);
  const auto pin = [&](Machine& m, auto&) {
    if (size == 0 || (reinterpret_cast<std::uintptr_t>(memory) | size) % kPage != 0) {
      misuse("pinning part of a page");
    }
    if (std::cmp_greater(size, setting("STAND_IN_PIN", 64 * stepwell::kMiB))) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    if (!m.pinned.emplace(first, size).second) misuse("pinning twice");
    return CUDA_SUCCESS;
  };
  const CUresult result = enter(__func__, pin, CUDA_ERROR_OUT_OF_MEMORY);
  const std::lock_guard lock(machine().mutex);
  auto& refused = machine().refused;
  refused.erase(refused.lower_bound(first), refused.lower_bound(first + size));
  if (result != CUDA_SUCCESS) refused[first] = size;
  return result;
}

CUresult cuMemHostUnregister(void* memory) {
  return enter(__func__, [&](Machine& m, auto& lock) {
    m.drain(lock);
    if (m.pinned.erase(static_cast<std::byte*>(memory)) == 0) misuse("unpinning twice");
  });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int /*priority*/) {
  return enter(__func__, [&](Machine& m, auto&) {
    if (flags != CU_STREAM_NON_BLOCKING) misuse("a stream that the default one would wait for");
    const auto& made = m.every_stream.emplace_back(std::make_shared<Stream>(Stream{current_gpu()}));
    m.streams[made.get()] = made;
    *stream = reinterpret_cast<CUstream>(made.get());
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return enter(__func__, [&](Machine& m, auto&) {
    if (m.streams.erase(stream) == 0) misuse("destroying a stream twice");
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return enter(__func__, [&](Machine& m, auto&) {
    const bool captured = stream != nullptr && stream == m.capturing;
    *status = captured ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return enter(__func__, [&](Machine& m, auto&) {
    ++m.other_objects;
    *event = reinterpret_cast<CUevent>(new Event{current_gpu()});
  });
}

CUresult cuEventDestroy(CUevent event) {
  return enter(__func__, [&](Machine& m, auto&) {
    --m.other_objects;
    delete &event_of(event);
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return enter(__func__, [&](Machine& m, auto&) {
    if (stream != nullptr && stream == m.capturing) misuse("an event that only a graph reaches");
    const auto mark = std::make_shared<Mark>(Mark{m.stream(stream)});
    if (mark->stream->gpu != event_of(event).gpu) misuse("an event of another GPU");
    mark->stream->work.emplace_back([mark] { return mark->reached = true; });
    event_of(event).mark = mark;
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return enter(__func__, [&](Machine& m, auto&) {
    const auto mark = event_of(event).mark;
    m.stream(stream)->work.emplace_back([mark] { return !mark || mark->advance(); });
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

// Asking once is not waiting.
CUresult cuEventQuery(CUevent event) {
  return enter(__func__, [&](Machine& m, auto&) {
    Mark* const mark = event_of(event).mark.get();
    if (mark == nullptr || mark->reached) return CUDA_SUCCESS;
    if (m.only_thread && m.only_thread != std::this_thread::get_id()) return CUDA_ERROR_NOT_READY;
    const bool done = std::exchange(mark->asked, true) && mark->advance();
    if (m.crashed) return CUDA_ERROR_ILLEGAL_ADDRESS;
    return done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return enter(__func__, [&](Machine& m, auto&) {
    std::byte* const target = side_of_copy(m, to, size);
    const std::byte* const source = side_of_copy(m, from, size);
    if (target == nullptr || source == nullptr) return CUDA_ERROR_INVALID_VALUE;
    m.queued_bytes += static_cast<long long>(size);
    m.stream(stream)->work.emplace_back([target, source, size, corrupt = m.fails("corrupt")] {
      std::memcpy(target, source, size);
      if (corrupt) target[size - 2] ^= std::byte{1};
      return true;
    });
    return CUDA_SUCCESS;
  });
}

CUresult cuMemsetD8Async(CUdeviceptr memory, unsigned char value, size_t size, CUstream stream) {
  return enter(__func__, [&](Machine& m, auto&) {
    m.stream(stream)->work.emplace_back(
        [target = m.resolve_bytes(bytes_at(memory), size), value, size] {
          std::memset(target, value, size);
          return true;
        });
  });
}

CUresult cuModuleLoadData(CUmodule* module, const void* ptx) {
  return enter(__func__, [&](Machine&, auto&) {
    *module = static_cast<CUmodule>(const_cast<void*>(ptx));
    return check_ptx(static_cast<const char*>(ptx));
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return enter(__func__, [&](Machine& m, auto&) {
    const std::string declared = std::string(".entry ") + name + "(";
    const char* const entry = std::strstr(reinterpret_cast<const char*>(module), declared.c_str());
    if (entry == nullptr) return CUDA_ERROR_NOT_FOUND;
    const std::size_t bytes = std::strtoul(std::strchr(entry, '[') + 1, nullptr, 10);
    *function = reinterpret_cast<CUfunction>(
        &m.functions.emplace_back(Function{name, bytes, m.contexts.at(current_gpu()).id}));
    return CUDA_SUCCESS;
  });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned blocks, unsigned /*y*/, unsigned /*z*/,
                        unsigned threads, unsigned /*y*/, unsigned /*z*/, unsigned /*shared*/,
                        CUstream stream, void** arguments, void** /*extra*/) {
  return enter(__func__, [&](Machine& m, auto&) {
    const Function& function = *reinterpret_cast<Function*>(handle);
    if (function.context != m.contexts.at(current_gpu()).id) return CUDA_ERROR_INVALID_HANDLE;
    if (blocks == 0 || threads == 0 || threads > 1024) return CUDA_ERROR_INVALID_VALUE;
    Work work = kernel_work(function, arguments[0], *static_cast<std::size_t*>(arguments[1]));
    if (m.fails("full")) m.full = true;
    if (m.fails("hang")) work = [] { return false; };
    if (m.fails("crash")) work = [] { return machine().crashed = true; };
    m.stream(stream)->work.push_back(std::move(work));
    return CUDA_SUCCESS;
  });
}
}
// NOLINTEND(readability-identifier-naming)
