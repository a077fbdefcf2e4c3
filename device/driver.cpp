#include "device/driver.h"

#include <stepwell/text.h>

#include <cstdlib>

#include "base/error.h"
#include "base/machine.h"

namespace stepwell {
namespace {

const char* advice_for(int result) {
  switch (result) {
    case cuda::kNotInitialized:
      return "If this process was forked from one that had used CUDA, start it anew instead, as "
             "with multiprocessing's `spawn`; otherwise check the host with nvidia-smi";
    case cuda::kOutOfMemory:
    case cuda::kDeviceUnavailable:
      return "Check with nvidia-smi whether another process has it";
    case cuda::kSystemNotReady:
      return "Wait for that host's nvidia-fabricmanager, or have it started";
    case cuda::kSystemDriverMismatch:
    case cuda::kCompatNotSupportedOnDevice:
      return "libcuda.so.1 does not fit that host's kernel module: take CUDA's `compat` folder off "
             "LD_LIBRARY_PATH, or reboot a host whose driver was updated";
    default:
      return "Look for an Xid error in that host's kernel log, then start the job again to resume";
  }
}

}  // namespace

const cuda::Driver& cuda::driver() {
  // Never destroyed: runs in static objects outlive any point at which it could be.
  static const auto* const calls = new Driver;
  return *calls;
}

std::string cuda::describe(int result) {
  const char* text = nullptr;
  driver().error_text(result, &text);
  return fmt::format("{} (CUDA error {})", text != nullptr ? text : "an unknown error", result);
}

void cuda::check(const Gpu& gpu, const char* call, int result) {
  if (result == kSuccess) return;
  if (result == kOutOfMemory) {
    throw invalid("{} has too little memory ({} failed). Free some, or make the model smaller",
                  gpu.name(), call);
  }
  throw host_failure(fmt::format("{} failed on {}", call, gpu.name()), result);
}

Error cuda::host_failure(const std::string& what, int result) {
  return make_error(ErrorCode::kFailed, "{}: {}. {}", what, describe(result), advice_for(result));
}

std::string visible_gpus_note() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible == nullptr ? ""
                            : fmt::format(" (CUDA_VISIBLE_DEVICES is '{}')", printable(visible));
}

bool has_driver() { return !cuda::driver().library.path().empty(); }

int driver_version() {
  const auto& get = cuda::driver().version;
  int version = 0;
  return get.address != nullptr && get(&version) == cuda::kSuccess ? version : 0;
}

std::string cuda_version_text(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

int count_gpus() {
  const cuda::Driver& calls = cuda::driver();
  if (!has_driver()) {
    throw invalid(
        "{} has no GPU to use: no NVIDIA driver is installed, or this container was not given one "
        "({}). Run on a host with a GPU, or use the CPU",
        host_name(), calls.library.failure());
  }
  if (const int version = driver_version(); version > 0 && version < kOldestDriver) {
    throw invalid(
        "the NVIDIA driver of {} is too old: it supports CUDA {}, and stepwell needs {}. Update it",
        host_name(), cuda_version_text(version), cuda_version_text(kOldestDriver));
  }
  int result = calls.library.failure().empty() ? calls.init(0) : cuda::kStubLibrary;
  if (result == cuda::kStubLibrary) {
    throw invalid(
        "{} has no GPU to use: {} is a stub, and no driver. Take its folder off LD_LIBRARY_PATH",
        host_name(), calls.library.path());
  }
  int gpus = 0;
  if (result == cuda::kSuccess) result = calls.count(&gpus);
  if (result == cuda::kSuccess && gpus > 0) return gpus;
  if (result == cuda::kSuccess || result == cuda::kNoDevice) {
    throw invalid(
        "{} has no GPU to use: its driver shows none{}. Ask the scheduler for one, or use the CPU",
        host_name(), visible_gpus_note());
  }
  throw cuda::host_failure("CUDA does not start on " + host_name(), result);
}

}  // namespace stepwell
