#pragma once

#include <stepwell/text.h>

#include <functional>
#include <memory>
#include <string_view>

#include "base/page_buffer.h"
#include "device/gpu.h"

// What is made on a GPU and must be given back. All of these can be moved.
namespace stepwell {

using GpuHandle = std::unique_ptr<void, std::function<void(void*)>>;

// Memory on a GPU, not cleared. The host must not touch it.
class GpuBuffer {
 public:
  GpuBuffer() = default;

  // `what` completes "too little memory for".
  GpuBuffer(const Gpu& gpu, std::size_t bytes, std::string_view what);

  template <typename Value = float>
  [[nodiscard]] Value* data() const {
    return static_cast<Value*>(memory_.get());
  }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  GpuHandle memory_;
  std::size_t bytes_ = 0;
};

// Lets a GPU copy to and from these whole pages in the background, while the result lives.
// Where the host refuses, it warns once, and those copies block the thread that starts them.
[[nodiscard]] GpuHandle pin_memory(const Gpu& gpu, MutableBytes pages);
[[nodiscard]] bool pinning_failed();

class PinnedBuffer {
 public:
  PinnedBuffer(const Gpu& gpu, std::size_t bytes)
      : pages_(round_up(bytes, kPageSize)), pin_(pin_memory(gpu, pages_.bytes())) {}

  [[nodiscard]] MutableBytes bytes() const { return pages_.bytes(); }

  template <typename Value>
  [[nodiscard]] Value* data() const {
    return reinterpret_cast<Value*>(pages_.bytes().data());
  }

 private:
  PageBuffer pages_;
  GpuHandle pin_;
};

// A stream that runs beside the caller's, the default one included.
[[nodiscard]] GpuHandle make_stream(const Gpu& gpu);

// A point in a stream's work. Until it is recorded, it counts as reached.
class GpuEvent {
 public:
  // For work that involves no other rank, and has no deadline of its own.
  static constexpr Duration kLocalLimit = std::chrono::minutes(30);

  explicit GpuEvent(const Gpu& gpu);

  // Throws kInvalid if the stream is being captured into a graph.
  void record(GpuStream stream);

  // Work that is added to `stream` from now on waits for it.
  void hold_back(GpuStream stream) const;

  [[nodiscard]] bool reached() const;

  // Blocks this thread until it is reached. `poll` is called meanwhile, and throws to give up.
  void wait(const std::function<void()>& poll) const;

  // Also throws kTimeout after `limit`.
  void wait_up_to(Duration limit, const std::function<void()>& poll = {}) const;

 private:
  Gpu gpu_;
  GpuHandle event_;
};

// Calls `done` until it returns true, with ever longer pauses.
void wait_patiently(const std::function<bool()>& done, const std::function<void()>& poll);

}  // namespace stepwell
