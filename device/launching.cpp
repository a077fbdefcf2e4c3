// The part of Gpu that loads and launches kernels.
#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "base/error.h"
#include "device/driver.h"

namespace stepwell {
namespace {

constexpr const char* kPtx =
#include <device/kernels.ptx.inc>
    ;

struct LoadedKernels {
  unsigned long long context = 0;  // the id, which changes if the program resets the GPU
  std::map<std::string_view, void*> functions;
};

std::mutex kernels_mutex;

LoadedKernels& kernels_of(int gpu) {
  static auto* const loaded = new std::map<int, LoadedKernels>;
  return (*loaded)[gpu];
}

void check_compiled(const Gpu& gpu, int result) {
  if (result == cuda::kJitCompilerNotFound || result == cuda::kJitCompilationDisabled) {
    throw invalid(
        "the driver cannot compile stepwell's kernels for {}: {}. Unset CUDA_DISABLE_PTX_JIT, and "
        "let the job see the driver's libnvidia-ptxjitcompiler.so.1",
        gpu.name(), cuda::describe(result));
  }
  cuda::check(gpu, cuda::driver().load_module.name, result);
}

}  // namespace

void Gpu::load_kernels() const {
  const cuda::Driver& driver = cuda::driver();
  LoadedKernels loaded;
  cuda::call(*this, driver.context_id, context_, &loaded.context);
  const std::lock_guard lock(kernels_mutex);
  LoadedKernels& known = kernels_of(index_);
  if (!known.functions.empty() && known.context == loaded.context) return;

  void* module = nullptr;
  check_compiled(*this, cuda::attempt(*this, driver.load_module, &module, kPtx));
  // All at once: CUDA loads a kernel when it is asked for, which can wait for all that are running.
  constexpr std::string_view kEntry = ".entry ";
  for (std::string_view rest = kPtx; rest.find(kEntry) != std::string_view::npos;) {
    rest.remove_prefix(rest.find(kEntry) + kEntry.size());
    const std::string_view kernel = rest.substr(0, rest.find('('));
    cuda::call(*this, driver.get_function, &loaded.functions[kernel], module,
               std::string(kernel).c_str());
  }
  known = std::move(loaded);
}

void Gpu::launch_named(const char* name, const void* kernel, std::size_t items,
                       GpuStream stream) const {
  constexpr unsigned kThreads = 256;
  constexpr std::size_t kMostBlocks = 65535;  // past that, a thread takes several items
  std::unique_lock lock(kernels_mutex);
  void* const function = kernels_of(index_).functions.at(name);
  lock.unlock();
  const auto blocks =
      static_cast<unsigned>(std::min((items + kThreads - 1) / kThreads, kMostBlocks));
  std::array<void*, 2> arguments{const_cast<void*>(kernel), &items};
  cuda::check(*this, name,
              cuda::attempt(*this, cuda::driver().launch, function, blocks, 1U, 1U, kThreads, 1U,
                            1U, 0U, stream, arguments.data(), nullptr));
}

}  // namespace stepwell
