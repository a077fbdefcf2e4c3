#pragma once

#include <stepwell/error.h>
#include <stepwell/tensor.h>
#include <stepwell/text.h>
#include <sys/types.h>

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

namespace stepwell {

[[nodiscard]] bool has_driver();

// The newest CUDA that the driver supports, as 1000 * major + 10 * minor; 0 if there is no driver.
[[nodiscard]] int driver_version();
inline constexpr int kOldestDriver = 12000;

// "13.0" for 13000.
[[nodiscard]] std::string cuda_version_text(int version);

// How many GPUs this process sees. Throws kInvalid if it has none or too old a driver, and kFailed
// if the driver does not start.
[[nodiscard]] int count_gpus();

// For a message: " (CUDA_VISIBLE_DEVICES is '0,1')", or nothing.
[[nodiscard]] std::string visible_gpus_note();

struct GpuFacts {
  std::string name;
  std::string uuid;
  int major = 0;  // of the compute capability
  int minor = 0;
};

// One GPU, for any thread, in the primary context that frameworks use too. A lack of memory or of a
// library is kInvalid, other failures kFailed.
class Gpu {
 public:
  struct Memory {
    std::size_t free = 0;
    std::size_t total = 0;
  };

  // Some hosts cannot pin much at once, and no copy may span two pinned ranges. So both are cut at
  // the addresses that are multiples of this.
  static constexpr std::size_t kPinnedPiece = std::size_t{64} << 20U;

  explicit Gpu(Device device);

  [[nodiscard]] Device device() const { return {Device::Kind::kCuda, index_}; }

  // "GPU 0 of node07".
  [[nodiscard]] std::string name() const;

  [[nodiscard]] GpuFacts facts() const;
  [[nodiscard]] Memory memory() const;

  // Throws kInvalid unless a tensor that is not empty really is on this GPU.
  void check_holds(std::string_view tensor, const TensorView& view) const;

  // Makes this GPU the calling thread's.
  void use() const;

  // The same for destructors. False if nothing may be given back, as in a forked process.
  [[nodiscard]] bool use_quietly() const noexcept;

  // Before the first `launch`. Throws kInvalid if the driver cannot compile them for this GPU.
  void load_kernels() const;

  // These only add work to the stream. Host memory must have been given to `pin_memory`.
  void copy(void* to, const void* from, std::size_t bytes, GpuStream stream) const;
  void clear(void* memory, std::size_t bytes, GpuStream stream) const;

  template <typename Kernel>
  void launch(const Kernel& kernel, std::size_t items, GpuStream stream) const {
    if (items > 0) launch_named(Kernel::kName, &kernel, items, stream);
  }

 private:
  void launch_named(const char* name, const void* kernel, std::size_t items,
                    GpuStream stream) const;

  int index_;
  int handle_ = 0;
  void* context_ = nullptr;
  pid_t process_;
};

// A GPU has missed a deadline. Giving anything back would wait for it, so from now on nothing is,
// and the process does not wait long for CUDA at its exit.
void give_up_on_gpus() noexcept;
[[nodiscard]] bool gave_up_on_gpus() noexcept;

// For a call into NVIDIA's libraries that may never return. Runs it on a thread of its own, so it
// must own what it uses. After `limit`, gives up and returns false.
[[nodiscard]] bool returns_within(Duration limit, std::function<void()> call);

}  // namespace stepwell
