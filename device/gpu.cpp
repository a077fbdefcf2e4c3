#include "device/gpu.h"

#include <dlfcn.h>
#include <stepwell/text.h>

#include <atomic>

#include "base/error.h"
#include "base/machine.h"
#include "base/module_file.h"

namespace stepwell {
namespace {

using Kind = CudaStatus::Kind;

// For the whole process, as a GPU's state is.
std::atomic<bool> gpu_given_up = false;

const CudaApi& load_cuda_module() {
  const ModuleFile file = find_module_file("libstepwell_cuda.so");
  if (file.path.empty()) {
    throw invalid(
        "the stepwell on {} has no CUDA back end: there is {}. Build stepwell where the CUDA "
        "Toolkit is installed, or use the CPU",
        host_name(), file.absence);
  }
  void* module = dlopen(file.path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (module == nullptr) {
    throw invalid(
        "cannot load the CUDA back end on {}: {}. Install or `module load` the CUDA that stepwell "
        "was built with, or use the CPU",
        host_name(), dlerror());
  }
  const auto module_version =
      reinterpret_cast<decltype(&stepwell_cuda_version)>(dlsym(module, "stepwell_cuda_version"));
  const auto api =
      reinterpret_cast<decltype(&stepwell_cuda_api)>(dlsym(module, "stepwell_cuda_api"));
  const std::string found = module_version != nullptr ? module_version() : "of an unknown version";
  if (found != version() || api == nullptr) {
    throw invalid("{} on {} belongs to stepwell {}, and this is {}; install the two together",
                  file.path, host_name(), found, version());
  }
  return *api();
}

std::string visibility_note() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible == nullptr ? ""
                            : fmt::format(" (CUDA_VISIBLE_DEVICES is '{}')", printable(visible));
}

}  // namespace

const CudaApi& cuda_api() {
  static const CudaApi& api = load_cuda_module();
  return api;
}

std::string cuda_version_text(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

int count_gpus() {
  const CudaApi& api = cuda_api();
  int gpus = 0;
  const CudaStatus status = api.count(gpus);
  if (status.kind == Kind::kDone && gpus > 0) return gpus;
  // CUDA reports a missing driver as one that is too old.
  if (status.kind == Kind::kOldDriver && api.driver_version() == 0) {
    throw invalid(
        "{} has no GPU to use: no NVIDIA driver is installed, or this container was not given one. "
        "Run on a host with a GPU, or use the CPU",
        host_name());
  }
  if (status.kind == Kind::kOldDriver) {
    throw invalid(
        "the NVIDIA driver of {} is too old: it supports CUDA {}, and stepwell was built with {}. "
        "Update the driver, or build with an older toolkit",
        host_name(), cuda_version_text(api.driver_version()),
        cuda_version_text(api.runtime_version()));
  }
  if (status.kind == Kind::kDone || status.kind == Kind::kNoGpu) {
    throw invalid(
        "{} has no GPU to use: its driver shows none{}. Ask the scheduler for one, or use the CPU",
        host_name(), visibility_note());
  }
  throw invalid("CUDA does not start on {}: {}. Check it with nvidia-smi", host_name(),
                status.text);
}

Gpu::Gpu(Device device) : api_(&cuda_api()), index_(device.index) {
  STEPWELL_CHECK(device.is_gpu());
  if (const int gpus = count_gpus(); index_ < 0 || index_ >= gpus) {
    throw invalid("there is no {}: it shows {}{}, counted from 0", name(), gpus, visibility_note());
  }
  const CudaStatus status = api_->use(index_);
  if (status.kind == Kind::kFailed) {
    throw invalid("cannot use {}: {}. Check with nvidia-smi whether another process has it", name(),
                  status.text);
  }
  check(status);
}

std::string Gpu::name() const { return fmt::format("GPU {} of {}", index_, host_name()); }

GpuFacts Gpu::facts() const {
  GpuFacts facts;
  check(api_->describe(index_, facts));
  return facts;
}

void Gpu::check_holds(std::string_view tensor, const TensorView& view) const {
  if (view.device != device()) {
    throw invalid(
        "the tensor '{}' is on GPU {}, but this rank uses GPU {}; start one rank for each GPU",
        printable(tensor), view.device.index, index_);
  }
  if (element_count(view.shape) == 0) return;
  int owner = -1;
  check(api().owner(view.data, owner));
  if (owner == index_) return;
  throw invalid(
      "the tensor '{}' is said to be on GPU {}, but its memory is on {}; correct its device",
      printable(tensor), index_, owner < 0 ? "no GPU" : fmt::format("GPU {}", owner));
}

const CudaApi& Gpu::api() const {
  check(api_->use(index_));
  return *api_;
}

bool Gpu::check(const CudaStatus& status) const {
  switch (status.kind) {
    case Kind::kDone:
      return true;
    case Kind::kPending:
      return false;
    case Kind::kNoMemory:
      throw invalid("{} has too little memory ({} failed). Free some, or make the model smaller",
                    name(), status.call);
    case Kind::kAbsent:
      throw invalid("cannot load {} on {}: {}. Install it, or add its folder to LD_LIBRARY_PATH",
                    status.call, host_name(), status.text);
    default:
      throw make_error(ErrorCode::kFailed,
                       "{} failed on {}: {}. Look for an Xid error in that host's kernel log, then "
                       "start the job again to resume",
                       status.call, name(), status.text);
  }
}

void Gpu::give_up() noexcept { gpu_given_up = true; }
bool Gpu::given_up() noexcept { return gpu_given_up; }

void Gpu::load_kernels() const {
  const CudaStatus status = api().load_kernels();
  if (status.kind == Kind::kNoKernels) {
    const GpuFacts gpu = facts();
    throw invalid(
        "stepwell has no kernels that {} ({}) can run: {}. Build it with "
        "-DCMAKE_CUDA_ARCHITECTURES={}{}",
        name(), gpu.name.data(), status.text, gpu.major, gpu.minor);
  }
  check(status);
}

void Gpu::copy(void* to, const void* from, std::size_t bytes, GpuStream stream) const {
  if (bytes > 0) check(api().copy(to, from, bytes, stream));
}

void Gpu::clear(void* memory, std::size_t bytes, GpuStream stream) const {
  if (bytes > 0) check(api().clear(memory, bytes, stream));
}

}  // namespace stepwell
