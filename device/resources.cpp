#include "device/resources.h"

#include <thread>

#include "base/error.h"
#include "base/machine.h"
#include "base/patience.h"

namespace stepwell {
namespace {

GpuHandle handle_of(const Gpu& gpu, void* object, CudaStatus (CudaApi::*give_back)(void*) const) {
  return {object, [gpu, give_back](void* owned) {
            gpu.quietly([&](const CudaApi& api) { (api.*give_back)(owned); });
          }};
}

}  // namespace

GpuBuffer::GpuBuffer(const Gpu& gpu, std::size_t bytes, std::string_view what) : bytes_(bytes) {
  if (bytes == 0) return;
  void* memory = nullptr;
  const CudaStatus status = gpu.api().allocate(memory, bytes);
  if (status.kind == CudaStatus::Kind::kNoMemory) {
    std::size_t free = 0;
    std::size_t total = 0;
    gpu.check(gpu.api().memory(free, total));
    throw invalid(
        "{} has too little memory for {}: that takes {} more, and {} of {} are free. Make it "
        "smaller, or end what else uses the GPU",
        gpu.name(), what, format_bytes(bytes), format_bytes(free), format_bytes(total));
  }
  gpu.check(status);
  memory_ = handle_of(gpu, memory, &CudaApi::free);
}

GpuHandle pin_memory(const Gpu& gpu, MutableBytes pages) {
  if (pages.empty()) return {};
  const CudaStatus status = gpu.api().pin(pages.data(), pages.size());
  if (status.kind == CudaStatus::Kind::kNoMemory) {
    throw invalid(
        "{} has too little memory to pin {} for copies to and from its GPU; give the job more "
        "memory, or raise `ulimit -l`",
        host_name(), format_bytes(pages.size()));
  }
  gpu.check(status);
  return handle_of(gpu, pages.data(), &CudaApi::unpin);
}

GpuHandle make_stream(const Gpu& gpu) {
  GpuStream stream = nullptr;
  gpu.check(gpu.api().create_stream(stream));
  return handle_of(gpu, stream, &CudaApi::destroy_stream);
}

GpuEvent::GpuEvent(const Gpu& gpu) : gpu_(gpu) {
  void* event = nullptr;
  gpu.check(gpu.api().create_event(event));
  event_ = handle_of(gpu, event, &CudaApi::destroy_event);
}

void GpuEvent::record(GpuStream stream) { gpu_.check(gpu_.api().record(event_.get(), stream)); }

void GpuEvent::hold_back(GpuStream stream) const {
  gpu_.check(gpu_.api().await(event_.get(), stream));
}

bool GpuEvent::reached() const { return gpu_.check(gpu_.api().query(event_.get())); }

void GpuEvent::wait(const std::function<void()>& poll) const {
  wait_patiently([&] { return reached(); }, poll);
}

void GpuEvent::wait_up_to(Duration limit, const std::function<void()>& poll) const {
  wait([&, start = std::chrono::steady_clock::now()] {
    if (poll) poll();
    if (std::chrono::steady_clock::now() - start < limit) return;
    Gpu::give_up();
    throw make_error(ErrorCode::kTimeout,
                     "{} has not finished its work in {}. Check it with nvidia-smi, then start the "
                     "job again to resume",
                     gpu_.name(), format_duration(limit));
  });
}

void wait_patiently(const std::function<bool()>& done, const std::function<void()>& poll) {
  const Patience patience(false);
  while (!done()) {
    if (poll) poll();
    std::this_thread::sleep_for(patience.pause());
  }
}

}  // namespace stepwell
