#pragma once

#include <pthread.h>
#include <sys/types.h>

#include <cstdint>
#include <ctime>
#include <map>
#include <string>
#include <vector>

#include "base/descriptor.h"

namespace stepwell {

struct StackFrame {
  std::string function;
  std::string file;  // of a native frame, its library or program
  std::string line;  // of a native frame with no name, its offset there
};

// Looks at another thread of this process by a signal, but never so that it would cut a sleep or a
// poll of that thread short.
class TrainingThread {
 public:
  // The calling thread.
  TrainingThread();

  [[nodiscard]] pthread_t handle() const { return handle_; }

  // Innermost first, and only up to the Python interpreter. A thread that sleeps, or runs in code
  // that is not known to unwind safely, gives one frame. Empty where /proc does not say.
  [[nodiscard]] std::vector<StackFrame> native_stack() const;

  // Whether it is blocked in gloo, or spins in MPI. Both are cheap enough to ask all the time.
  [[nodiscard]] bool blocked_in_collective();
  [[nodiscard]] bool spins_in_mpi() const;

 private:
  pid_t id_;
  pthread_t handle_;
  clockid_t cpu_clock_{};
  // Kept open, since finding them in /proc costs more than reading them.
  Descriptor syscall_;
  Descriptor schedstat_;
  std::map<std::uintptr_t, bool> waits_at_;  // by the stack pointer of a blocked thread
};

// The call of MPI or of torch.distributed that a stack waits in; empty if there is none.
[[nodiscard]] std::string wait_in(const std::vector<StackFrame>& native_stack);

// The path of a loaded library whose name begins like this; empty if there is none.
[[nodiscard]] std::string loaded_library(std::string_view name);

}  // namespace stepwell
