#include "device/gpu.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <future>
#include <mutex>
#include <set>
#include <thread>

#include "base/error.h"
#include "base/machine.h"
#include "base/quiet_thread.h"
#include "device/driver.h"

namespace stepwell {
namespace {

constexpr Duration kExitLimit = std::chrono::seconds(5);

// For the whole process, as a GPU's state is.
std::atomic<bool> gpus_given_up = false;

// True once for each GPU.
bool is_first_use(int gpu) {
  static std::mutex mutex;
  static auto* const used = new std::set<int>;
  const std::lock_guard lock(mutex);
  return used->insert(gpu).second;
}

// CUDA's own handlers run at exit too, and wait for the GPU.
void limit_exit(int status, void* /*unused*/) {
  start_quiet_thread([status] {
    std::this_thread::sleep_for(kExitLimit);
    _exit(status);
  }).detach();
}

}  // namespace

Gpu::Gpu(Device device) : index_(device.index), process_(getpid()) {
  STEPWELL_CHECK(device.is_gpu());
  if (const int gpus = count_gpus(); index_ < 0 || index_ >= gpus) {
    throw invalid("there is no {}: it shows {}{}, counted from 0", name(), gpus,
                  visible_gpus_note());
  }
  const cuda::Driver& driver = cuda::driver();
  const cuda::RelaxedCapture relaxed;
  // Retaining also revives a context that the program has reset. One reference is kept for good.
  int result = driver.device(&handle_, index_);
  if (result == cuda::kSuccess) result = driver.retain_context(&context_, handle_);
  if (result != cuda::kSuccess) throw cuda::host_failure("cannot use " + name(), result);
  if (!is_first_use(index_)) driver.release_context(handle_);
  use();
}

std::string Gpu::name() const { return fmt::format("GPU {} of {}", index_, host_name()); }

GpuFacts Gpu::facts() const {
  const cuda::Driver& driver = cuda::driver();
  GpuFacts facts;
  std::array<char, 257> model{};
  cuda::Uuid uuid{};
  cuda::call(*this, driver.name, model.data(), static_cast<int>(model.size() - 1), handle_);
  cuda::call(*this, driver.uuid, &uuid, handle_);
  cuda::call(*this, driver.attribute, &facts.major, cuda::kComputeCapabilityMajor, handle_);
  cuda::call(*this, driver.attribute, &facts.minor, cuda::kComputeCapabilityMinor, handle_);
  facts.name = model.data();
  facts.uuid.assign(uuid.data(), uuid.size());
  return facts;
}

Gpu::Memory Gpu::memory() const {
  Memory memory;
  cuda::call(*this, cuda::driver().memory, &memory.free, &memory.total);
  return memory;
}

void Gpu::check_holds(std::string_view tensor, const TensorView& view) const {
  if (view.device != device()) {
    throw invalid(
        "the tensor '{}' is on GPU {}, but this rank uses GPU {}; start one rank for each GPU",
        printable(tensor), view.device.index, index_);
  }
  if (element_count(view.shape) == 0) return;
  // Not by its context: memory from a pool or from cuMemMap, such as an expandable segment, has
  // none.
  std::array asked{cuda::kPointerMemoryType, cuda::kPointerIsManaged, cuda::kPointerDeviceOrdinal};
  unsigned type = 0;
  unsigned managed = 0;
  int owner = -1;
  std::array<void*, asked.size()> answers{&type, &managed, &owner};
  const auto& ask = cuda::driver().pointer_attributes;
  const int result = cuda::attempt(*this, ask, static_cast<unsigned>(asked.size()), asked.data(),
                                   answers.data(), cuda::address_of(view.data));
  if (result != cuda::kInvalidContext) cuda::check(*this, ask.name, result);
  if (type != cuda::kMemoryTypeDevice && managed == 0) owner = -1;
  if (owner == index_) return;
  throw invalid(
      "the tensor '{}' is said to be on GPU {}, but its memory is on {}; correct its device",
      printable(tensor), index_, owner < 0 ? "no GPU" : fmt::format("GPU {}", owner));
}

void Gpu::use() const {
  const auto& set = cuda::driver().set_context;
  cuda::check(*this, set.name, set(context_));
}

bool Gpu::use_quietly() const noexcept {
  return !gpus_given_up && getpid() == process_ &&
         cuda::driver().set_context(context_) == cuda::kSuccess;
}

void Gpu::copy(void* to, const void* from, std::size_t bytes, GpuStream stream) const {
  for (std::size_t done = 0; done < bytes;) {
    const cuda::Address target = cuda::address_of(to) + done;
    const cuda::Address source = cuda::address_of(from) + done;
    const std::size_t size = std::min(
        bytes - done, kPinnedPiece - std::max(target % kPinnedPiece, source % kPinnedPiece));
    cuda::call(*this, cuda::driver().copy, target, source, size, stream);
    done += size;
  }
}

void Gpu::clear(void* memory, std::size_t bytes, GpuStream stream) const {
  constexpr unsigned char kZero = 0;
  if (bytes == 0) return;
  cuda::call(*this, cuda::driver().fill, cuda::address_of(memory), kZero, bytes, stream);
}

void give_up_on_gpus() noexcept {
  if (!gpus_given_up.exchange(true)) on_exit(limit_exit, nullptr);
}

bool gave_up_on_gpus() noexcept { return gpus_given_up; }

bool returns_within(Duration limit, std::function<void()> call) {
  std::packaged_task<void()> task(std::move(call));
  std::future<void> done = task.get_future();
  std::thread thread = start_quiet_thread(std::move(task));
  if (done.wait_for(limit) != std::future_status::ready) {
    thread.detach();
    give_up_on_gpus();
    return false;
  }
  thread.join();
  done.get();
  return true;
}

}  // namespace stepwell
