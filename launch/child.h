#pragma once

#include <stepwell/text.h>
#include <sys/types.h>

#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "base/spawn.h"

namespace stepwell::launch {

using SteadyClock = std::chrono::steady_clock;

// A command in a process group of its own, which the terminal's Ctrl-C does not reach. If this
// process is killed, or this object goes while the command runs, the group is ended.
class Child {
 public:
  enum class Errors { kShared, kPiped };
  // A terminal is never shared: reading it would stop the group.
  enum class Input { kNone, kShared };

  // Throws kInvalid if the command cannot be started.
  Child(const Invocation& invocation, Errors errors, Input input = Input::kNone);
  ~Child();
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  [[nodiscard]] Pipe& output() { return output_; }
  [[nodiscard]] Pipe& errors() { return errors_; }

  // Once it has ended: its exit status, or 128 plus the signal that killed it.
  [[nodiscard]] std::optional<int> status();

  void signal(int number) const;
  void signal_group(int number) const;

  // While the lock is held, no thread makes or ends a Child.
  [[nodiscard]] static std::unique_lock<std::mutex> lock_all();
  [[nodiscard]] static bool any_owns(pid_t pid);  // with that lock

  // Whether this object will collect that process.
  [[nodiscard]] bool owns(pid_t pid) const { return pid == pid_ || pid == guard_; }

 private:
  void end();

  pid_t guard_ = -1;  // leads the group
  pid_t pid_ = -1;
  std::optional<int> status_;
  Descriptor lifeline_;
  Pipe output_;
  Pipe errors_;
};

// Collects processes that have ended and are ours only because we adopted them.
void reap_orphans(const std::function<bool(pid_t)>& is_owned);

// The program that a shell would start for `name`; empty if there is none.
[[nodiscard]] std::string path_of_program(const std::string& name);

// Throws kInvalid unless `name` is a program that can be started.
void require_program(const std::string& name);

// "exit status 3", or "exit status 137 (signal 9, Killed)".
[[nodiscard]] std::string describe_status(int status);

}  // namespace stepwell::launch
