#include "worker/inspection/inspector.h"

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <ranges>

#include "base/error.h"
#include "worker/inspection/flight_recorder.h"
#include "worker/inspection/python_stacks.h"

namespace stepwell {
namespace {

using Inspection = to_master::Inspection;

constexpr std::uint64_t kSamplesPerLookForGroups = 16;
constexpr std::size_t kMostFrames = 64;
constexpr std::size_t kMostOtherThreads = 8;
constexpr std::size_t kMostFramesOfOthers = 4;
constexpr std::size_t kMostNameBytes = 256;

bool has(const std::string& text, const char* part) { return text.find(part) != std::string::npos; }

// The second is stepwell's own package in a checkout.
bool is_installed(const StackFrame& frame) {
  return has(frame.file, "-packages/") || has(frame.file, "/python/stepwell/");
}

bool is_standard(const StackFrame& frame) {
  return !is_installed(frame) &&
         (has(frame.file, "/lib/python3") || has(frame.file, "/lib64/python3") ||
          frame.file.starts_with("<frozen"));
}

std::string spot(const StackFrame& frame, const std::string& file) {
  std::string text = fmt::format("`{}`, {}{}{}", frame.function.substr(0, kMostNameBytes),
                                 file.substr(file.size() - std::min(file.size(), kMostNameBytes)),
                                 frame.line.empty() ? "" : ":", frame.line);
  std::ranges::replace(text, '\n', ' ');
  return text;
}

std::string lines_of(const std::vector<StackFrame>& frames, std::size_t most,
                     const char* indent = "") {
  std::string text;
  for (const StackFrame& frame : frames | std::views::take(most)) {
    text += fmt::format("{}{}\n", indent, spot(frame, frame.file));
  }
  return text;
}

void add_stacks(Inspection& answer, pthread_t thread, const std::vector<StackFrame>& native) {
  PythonStacks python = read_python_stacks();
  const auto own = python.threads.extract(thread);
  const std::vector<StackFrame>& frames = own ? own.mapped() : native;
  if (frames.empty()) return;
  answer.place = place_of(frames);
  answer.stack = lines_of(frames, kMostFrames);
  // Making a group waits for the others in a poll, where no native stack is taken.
  if (answer.waits_in.empty() &&
      frames.front().file.ends_with("/distributed/distributed_c10d.py")) {
    answer.waits_in = "a collective";
  }
  if (python.gil_is_held) answer.place += ", while C code holds the GIL";
  // Those that are idle in the standard library come last.
  std::vector<std::vector<StackFrame>> others;
  others.reserve(python.threads.size());
  for (auto& [handle, stack] : python.threads) others.push_back(std::move(stack));
  std::ranges::stable_partition(others,
                                [](const auto& stack) { return !is_standard(stack.front()); });
  for (const auto& stack : others | std::views::take(kMostOtherThreads)) {
    answer.other_threads += "another thread:\n" + lines_of(stack, kMostFramesOfOthers, "  ");
  }
}

}  // namespace

std::string place_of(const std::vector<StackFrame>& stack) {
  const auto brief = [](const StackFrame& frame) {
    return spot(frame, std::filesystem::path(frame.file).filename());
  };
  const auto own = std::ranges::find_if(
      stack, [](const StackFrame& frame) { return !is_installed(frame) && !is_standard(frame); });
  // Of a library's frames, the innermost with a name that its users know.
  const auto known = std::find_if(stack.begin(), own, [](const StackFrame& frame) {
    const std::string& name = frame.function;
    return is_installed(frame) && !name.starts_with('<') && name != "wrapper" &&
           (!name.starts_with('_') || name == "__next__" || name == "__getitem__");
  });
  if (own == stack.end()) return brief(known == own ? stack.front() : *known);
  if (known == own) return brief(*own);
  return fmt::format("`{}`, under {}", known->function.substr(0, kMostNameBytes), brief(*own));
}

struct Inspector::Shared {
  Env env;
  Revocable<ToMaster> send;
  std::atomic<Duration> waited{};
  std::atomic<Duration> watched{};

  // The inspecting thread's own.
  std::shared_ptr<TrainingThread> thread{};
  std::optional<FlightRecorder> gloo{};
  std::optional<FlightRecorder> nccl{};
  bool has_mpi = false;
  bool has_nccl_groups = false;
  bool has_gloo_groups = false;
  std::uint64_t samples = 0;
  bool warned = false;
  Instant sampled_at{};

  template <typename Work>
  void attempt(Work work) {
    try {
      work();
    } catch (...) {
      if (std::exchange(warned, true)) return;
      env.log.warn("cannot tell all of what this rank waits for: {}", current_error().what());
    }
  }

  void find_libraries() {
    gloo.emplace(FlightRecorder::Backend::kGloo);
    nccl.emplace(FlightRecorder::Backend::kNccl);
    has_mpi = !loaded_library("libmpi").empty();
  }

  void add_counters(Inspection& answer, bool native_is_known) {
    // A thread runs on past NCCL's collectives, and then blocks somewhere in CUDA.
    for (const bool on_gpu : {true, false}) {
      for (auto& counter : (on_gpu ? nccl : gloo)->counters(env.clock->unix_ms())) {
        const bool unnamed = answer.waits_in.empty() ? on_gpu || !native_is_known
                                                     : answer.waits_in == "a collective";
        if (counter.pending && unnamed)
          answer.waits_in = counter.operation.substr(0, counter.operation.find(' '));
        if (on_gpu) counter.group += " on NCCL";
        answer.counters.push_back(std::move(counter));
      }
    }
  }

  void inspect(const to_rank::Inspect& question) {
    Inspection answer{question.number};
    attempt([&] {
      if (!gloo || question.stacks) find_libraries();
      // Only PyTorch has timeouts to get ahead of.
      if (!question.stacks && !gloo->loaded()) return;
      const std::vector<StackFrame> native = thread->native_stack();
      answer.waits_in = wait_in(native);
      if (question.stacks) add_stacks(answer, thread->handle(), native);
      add_counters(answer, !native.empty());
    });
    send(std::move(answer));
  }

  [[nodiscard]] std::optional<bool> waits() {
    if (!gloo) find_libraries();
    // A dump costs more than all the rest of a sample.
    if (samples++ % kSamplesPerLookForGroups == 0) {
      has_nccl_groups = has_nccl_groups || nccl->busy().has_value();
      has_gloo_groups = has_gloo_groups || gloo->busy().has_value();
    }
    if (has_nccl_groups) return nccl->busy();
    if (gloo->loaded() && thread->blocked_in_collective()) return true;
    if (has_mpi && !has_gloo_groups) return thread->spins_in_mpi();
    return gloo->loaded() ? std::optional(false) : std::nullopt;
  }

  void sample() {
    const Instant now = env.clock->now();
    const Duration span = std::min(now - std::exchange(sampled_at, now), 4 * kSampleInterval);
    attempt([&] {
      const std::optional<bool> waiting = waits();
      if (waiting) watched = watched.load() + span;
      if (waiting == true) waited = waited.load() + span;
    });
  }
};

Inspector::Inspector(Env env, Revocable<ToMaster> send)
    : shared_(new Shared{std::move(env), std::move(send)}) {
  thread_.post([] { pthread_setname_np(pthread_self(), "stepwell-watch"); });
  follow_this_thread();
}

void Inspector::follow_this_thread() {
  if (std::exchange(followed_, pthread_self()) == pthread_self()) return;
  thread_.post(
      [shared = shared_, thread = std::make_shared<TrainingThread>()] { shared->thread = thread; });
}

void Inspector::inspect(const to_rank::Inspect& question) {
  thread_.post([shared = shared_, question] { shared->inspect(question); });
}

void Inspector::measure_waiting() {
  thread_.when_idle(kSampleInterval, [shared = shared_] { shared->sample(); });
}

void Inspector::add_waiting_to(Pace& pace) const {
  pace.waited = shared_->waited;
  pace.watched = shared_->watched;
}

}  // namespace stepwell
