#include "device/resources.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/logger.h"
#include "base/patience.h"
#include "device/driver.h"

namespace stepwell {
namespace {

std::atomic<bool> pinning_has_failed = false;

template <typename GiveBack>
GpuHandle handle_of(const Gpu& gpu, void* object, GiveBack give_back) {
  return {object, [gpu, give_back](void* owned) {
            if (!gpu.use_quietly()) return;
            const cuda::RelaxedCapture relaxed;
            give_back(owned);
          }};
}

// False if the host refuses. Anything else is the GPU's failure.
bool try_to_pin(const Gpu& gpu, MutableBytes piece) {
  const auto& pin = cuda::driver().pin;
  const int result = cuda::attempt(gpu, pin, piece.data(), piece.size(), 0U);
  const std::array refusals{cuda::kInvalidValue, cuda::kOutOfMemory, cuda::kOperatingSystem,
                            cuda::kNotPermitted, cuda::kNotSupported};
  if (std::ranges::count(refusals, result) == 0) {
    cuda::check(gpu, pin.name, result);
    return true;
  }
  if (!pinning_has_failed.exchange(true)) {
    Logger().warn(
        "cannot pin memory for {}: {}. Saves still work, but hold training up for longer; give the "
        "job more memory, or raise `ulimit -l`",
        gpu.name(), cuda::describe(result));
  }
  return false;
}

}  // namespace

GpuBuffer::GpuBuffer(const Gpu& gpu, std::size_t bytes, std::string_view what) : bytes_(bytes) {
  if (bytes == 0) return;
  const cuda::Driver& driver = cuda::driver();
  cuda::Address address = 0;
  const int result = cuda::attempt(gpu, driver.allocate, &address, bytes);
  if (result == cuda::kOutOfMemory) {
    const auto [free, total] = gpu.memory();
    throw invalid(
        "{} has too little memory for {}: that takes {} more, and {} of {} are free. Make it "
        "smaller, or end what else uses the GPU",
        gpu.name(), what, format_bytes(bytes), format_bytes(free), format_bytes(total));
  }
  cuda::check(gpu, driver.allocate.name, result);
  memory_ = handle_of(gpu, std::bit_cast<void*>(address),
                      [&driver](void* owned) { driver.free(cuda::address_of(owned)); });
}

GpuHandle pin_memory(const Gpu& gpu, MutableBytes pages) {
  if (pages.empty()) return {};
  auto* const pieces = new std::vector<GpuHandle>;
  GpuHandle all(pieces, [pieces](void* /*same*/) { delete pieces; });
  while (!pages.empty()) {
    const std::size_t room =
        Gpu::kPinnedPiece - (cuda::address_of(pages.data()) % Gpu::kPinnedPiece);
    const MutableBytes piece = pages.first(std::min(room, pages.size()));
    if (try_to_pin(gpu, piece))
      pieces->push_back(handle_of(gpu, piece.data(), cuda::driver().unpin));
    pages = pages.subspan(piece.size());
  }
  return all;
}

bool pinning_failed() { return pinning_has_failed; }

GpuHandle make_stream(const Gpu& gpu) {
  constexpr int kFirst = -100;  // CUDA clamps it to the highest priority that the GPU has
  GpuStream stream = nullptr;
  cuda::call(gpu, cuda::driver().create_stream, &stream, cuda::kStreamNonBlocking, kFirst);
  return handle_of(gpu, stream, cuda::driver().destroy_stream);
}

GpuEvent::GpuEvent(const Gpu& gpu) : gpu_(gpu) {
  void* event = nullptr;
  cuda::call(gpu, cuda::driver().create_event, &event, cuda::kEventDisableTiming);
  event_ = handle_of(gpu, event, cuda::driver().destroy_event);
}

void GpuEvent::record(GpuStream stream) {
  const cuda::Driver& driver = cuda::driver();
  int status = cuda::kCaptureStatusNone;
  const int result = cuda::attempt(gpu_, driver.is_capturing, stream, &status);
  if (result != cuda::kStreamCaptureImplicit) cuda::check(gpu_, driver.is_capturing.name, result);
  if (result != cuda::kSuccess || status != cuda::kCaptureStatusNone) {
    throw invalid(
        "the stream's work on {} is being captured into a CUDA graph, so it cannot be waited for; "
        "save, restore and sum outside the capture",
        gpu_.name());
  }
  cuda::call(gpu_, driver.record, event_.get(), stream);
}

void GpuEvent::hold_back(GpuStream stream) const {
  cuda::call(gpu_, cuda::driver().await, stream, event_.get(), 0U);
}

bool GpuEvent::reached() const {
  const auto& query = cuda::driver().query;
  const int result = cuda::attempt(gpu_, query, event_.get());
  if (result != cuda::kNotReady) cuda::check(gpu_, query.name, result);
  return result == cuda::kSuccess;
}

void GpuEvent::wait(const std::function<void()>& poll) const {
  wait_patiently([&] { return reached(); }, poll);
}

void GpuEvent::wait_up_to(Duration limit, const std::function<void()>& poll) const {
  wait([&, start = std::chrono::steady_clock::now()] {
    if (poll) poll();
    if (std::chrono::steady_clock::now() - start < limit) return;
    give_up_on_gpus();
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
