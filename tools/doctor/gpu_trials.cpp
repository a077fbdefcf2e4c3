#include "tools/doctor/gpu_trials.h"

#include <stepwell/run.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/temporary_folder.h"
#include "coordinator/balancer.h"
#include "transport/gpu/gpu_sums.h"

namespace stepwell {
namespace {

constexpr const char* kWrongResultAdvice =
    "Do not train on it; if nvidia-smi and the kernel's log show no fault, report this as a bug";

// Bytes on a GPU that depend on their place, written and read without the code that a save uses.
class KnownTensor {
 public:
  KnownTensor(const Gpu& gpu, std::size_t size, Duration patience, const Interruption& interruption)
      : gpu_(gpu),
        patience_(patience),
        interruption_(interruption),
        memory_(gpu, size, "doctor's tensor (--size)"),
        chunk_(gpu, kChunk),
        copied_(gpu) {}

  [[nodiscard]] TensorView view() const {
    return {
        memory_.data(), DType::kU8, {static_cast<std::int64_t>(memory_.bytes())}, gpu_.device()};
  }

  void fill() {
    for (std::size_t at = 0; at < memory_.bytes(); at += kChunk) {
      const MutableBytes part = chunk_from(at);
      for (std::size_t i = 0; i < part.size(); ++i) part[i] = byte_at(at + i);
      copy(memory_.data<std::byte>() + at, part.data(), part.size());
    }
  }

  void clear() const { gpu_.clear(memory_.data(), memory_.bytes(), nullptr); }

  void verify() {
    for (std::size_t at = 0; at < memory_.bytes(); at += kChunk) {
      const MutableBytes part = chunk_from(at);
      copy(part.data(), memory_.data<std::byte>() + at, part.size());
      for (std::size_t i = 0; i < part.size(); ++i) {
        if (part[i] == byte_at(at + i)) continue;
        throw make_error(ErrorCode::kFailed,
                         "a tensor on {} came back from its checkpoint with byte {} changed. {}",
                         gpu_.name(), at + i, kWrongResultAdvice);
      }
    }
  }

 private:
  static constexpr std::size_t kChunk = 16 * kMiB;

  static std::byte byte_at(std::uint64_t place) {
    return static_cast<std::byte>(((place + 1) * 0x9e3779b97f4a7c15U) >> 56U);
  }

  [[nodiscard]] MutableBytes chunk_from(std::size_t at) const {
    interruption_.check();
    return chunk_.bytes().first(std::min(kChunk, memory_.bytes() - at));
  }

  void copy(void* to, const void* from, std::size_t size) {
    gpu_.copy(to, from, size, nullptr);
    copied_.record(nullptr);
    copied_.wait_up_to(patience_);
  }

  const Gpu& gpu_;
  Duration patience_;
  const Interruption& interruption_;
  GpuBuffer memory_;
  PinnedBuffer chunk_;
  GpuEvent copied_;
};

template <typename Work>
Duration time_of(const Work& work) {
  const auto began = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration_cast<Duration>(std::chrono::steady_clock::now() - began);
}

}  // namespace

RoundTrip save_and_restore(const Gpu& gpu, std::size_t size, Duration patience,
                           const Interruption& interruption) try {
  const TemporaryFolder folder("a checkpoint from the GPU");
  KnownTensor tensor(gpu, size, patience, interruption);
  const auto new_job = [&] {
    Run run(Group::alone(), {.location = folder.path() / "run",
                             .may_be_new_after_restart = true,
                             .stop_signals = {},
                             .interrupted = [&] { return interruption.requested(); },
                             .log = [](LogLevel, std::string_view) {}});
    run.track("tensor", tensor.view(), {.guarded = true});
    return run;
  };
  RoundTrip times;
  tensor.fill();
  Run saving = new_job();
  saving.start();
  saving.before_update();
  times.save = time_of([&] {
    saving.save(1);
    // As an optimizer's step does, this changes the tensor while the save is under way.
    saving.before_update();
    tensor.clear();
    saving.wait();
  });
  saving.finish(false);

  Run restoring = new_job();
  times.restore = time_of([&] { restoring.start(); });
  restoring.finish(false);
  tensor.verify();
  return times;
} catch (const Error& error) {
  if (error.code() != ErrorCode::kStorage && error.code() != ErrorCode::kNoSpace &&
      error.code() != ErrorCode::kUnsupported) {
    throw;
  }
  throw make_error(error.code(), "{}. That is only the test's folder: set TMPDIR, or lower --size",
                   error.what());
}

void sum_known_lanes(const Gpu& gpu, const GpuRanks& ranks, const Poll& poll) {
  constexpr std::size_t kCount = 256 * kKiB;
  constexpr std::size_t kPeriod = 7;
  // Small whole numbers, whose sum is exact in any order.
  const auto value_of = [](int lane, std::size_t i) {
    return static_cast<float>((i + static_cast<std::size_t>(lane)) % kPeriod);
  };
  const GradientOptions options{.count = kCount, .lanes = 3 * ranks.size, .device = gpu.device()};
  const LaneSplit split = even_split(options.lanes, ranks.size);
  const PinnedBuffer staged(gpu, kCount * sizeof(float));
  auto* const values = staged.data<float>();
  GpuEvent copied(gpu);
  GpuStream stream = nullptr;
  const auto copy = [&](void* to, const void* from) {
    gpu.copy(to, from, kCount * sizeof(float), stream);
    copied.record(stream);
    copied.wait(poll);
  };

  const auto sum = make_gpu_sum({options, ranks, &stream}, nullptr, split, poll);
  sum->begin_step(split, poll);
  while (const std::optional<Lane> lane = sum->next_lane()) {
    for (std::size_t i = 0; i < kCount; ++i) values[i] = value_of(lane->index, i);
    copy(lane->data, values);
  }
  copy(values, sum->finish(poll).data());

  std::array<float, kPeriod> expected{};
  for (int lane = 0; lane < options.lanes; ++lane) {
    for (std::size_t i = 0; i < kPeriod; ++i) expected.at(i) += value_of(lane, i);
  }
  for (std::size_t i = 0; i < kCount; ++i) {
    if (values[i] == expected.at(i % kPeriod)) continue;
    throw make_error(ErrorCode::kFailed, "{} got a wrong sum. {}", gpu.name(), kWrongResultAdvice);
  }
}

}  // namespace stepwell
