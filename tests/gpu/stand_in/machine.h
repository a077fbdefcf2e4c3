#pragma once

#include <cuda.h>
#include <sys/types.h>

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tests/gpu/stand_in/controls.h"

namespace stand_in {

// Ends the process: the code under test has broken a rule.
[[noreturn]] void misuse(const std::string& what);

[[nodiscard]] long long setting(const char* variable, long long fallback);

// Returns false if it cannot finish yet, and is then called again.
using Work = std::function<bool()>;

struct Stream {
  int gpu = 0;
  std::deque<Work> work;

  // Until `reached` is set or nothing is left. False if it had to stop before.
  bool run(const bool& reached = false);
};

struct Allocation {
  std::size_t size = 0;
  int gpu = 0;
  std::byte* backing = nullptr;
};

// A GPU's primary context.
struct Context {
  int gpu = 0;
  int references = 0;
  unsigned long long id = 0;              // 0 while it is not active
  std::optional<std::size_t> capacity{};  // if a framework has taken the rest
};

// A kernel as the PTX declares it.
struct Function {
  std::string name;
  std::size_t parameter_bytes = 0;
  unsigned long long context = 0;
};

// The state of all GPUs of a process. Every entry point holds `mutex`.
struct Machine final : Controls {
  Machine();

  void fail(const char* what, int nth) override;
  void stall_other_threads(bool stall) override;
  void leave_free(long long bytes) override;
  void capture(void* stream) override;
  void reset(int gpu) override;
  int live_objects() override;
  int calls(const char* name) override;
  long long bytes_to_copy() override;

  // Counts a call, and tells whether it is the one to fail.
  [[nodiscard]] bool fails(const std::string& what);

  [[nodiscard]] std::size_t bytes_in_use(int gpu) const;

  // A stream of the current GPU.
  [[nodiscard]] std::shared_ptr<Stream> stream(CUstream handle);

  // Null for memory that is on no GPU.
  [[nodiscard]] const std::pair<std::byte* const, Allocation>* find(const void* address) const;

  // Where `count` values of the current GPU's memory really are.
  template <typename Value>
  [[nodiscard]] Value* resolve(Value* address, std::size_t count) const {
    return reinterpret_cast<Value*>(resolve_bytes(address, count * sizeof(Value)));
  }
  [[nodiscard]] std::byte* resolve_bytes(const void* address, std::size_t size) const;

  // Runs everything on the current GPU, as CUDA does before it frees memory.
  void drain(std::unique_lock<std::mutex>& lock);

  std::mutex mutex;
  std::vector<int> visible;           // physical GPUs
  std::atomic<pid_t> started_in = 0;  // the process that called cuInit
  std::map<int, Context> contexts;
  std::deque<Function> functions;
  std::map<std::byte*, Allocation> allocations;
  std::map<std::byte*, std::size_t> pinned;
  std::map<std::byte*, std::size_t> refused;  // to pin
  std::map<void*, std::shared_ptr<Stream>> streams;
  std::map<std::pair<int, std::thread::id>, std::shared_ptr<Stream>> default_streams;
  std::vector<std::shared_ptr<Stream>> every_stream;  // destroyed ones may still have work
  int other_objects = 0;
  bool crashed = false;
  bool full = false;
  std::optional<std::thread::id> only_thread;
  std::map<std::string, int> counts;
  long long queued_bytes = 0;
  void* capturing = nullptr;

  struct Failure {
    int call = 0;
    int result = 0;  // 0 for the call's usual one
  };
  std::map<std::string, Failure> failures;
};

[[nodiscard]] Machine& machine();

// The calling thread's; it must have chosen one.
[[nodiscard]] int current_gpu();
void set_current_gpu(int gpu);

[[nodiscard]] Work kernel_work(const Function& function, const void* kernel, std::size_t items);

}  // namespace stand_in
