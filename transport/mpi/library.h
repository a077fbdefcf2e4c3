#pragma once

#include <stepwell/text.h>
#include <sys/types.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "transport/mpi/module.h"

namespace stepwell {

// MPI can be started only once in a process, so this is the one object that all runs share.
class MpiLibrary {
 public:
  // Keeps the module. Unless the program has started MPI itself, starts it and has it finalized at
  // a clean exit. Ends the process if starting takes longer than `timeout`.
  [[nodiscard]] static MpiLibrary& start(const MpiModule& module, int rank, Duration timeout);

  // Such as "Open MPI v4.1.4".
  [[nodiscard]] const std::string& name() const { return name_; }

  // Runs `action(api)` while no other thread of ours is in MPI, and throws if it returns an error.
  template <typename Action>
  void call(const char* what, const Action& action) {
    const std::lock_guard lock(mutex_);
    check_usable();
    if (const int code = action(api_); code != 0) fail(what, code);
  }

  void free(MpiHandle comm) noexcept;

  // For memory that a request which will never finish may still write to.
  void keep_for_good(std::shared_ptr<void> memory);

  // From now on, exiting does not wait for the other ranks.
  void mark_broken() { broken_ = true; }

  // A blocking call shuts out the other threads, so two runs that both made them could deadlock.
  // Returns the right to make them, or null while another has it.
  [[nodiscard]] std::shared_ptr<void> right_to_block();

 private:
  MpiLibrary(const MpiModule& module, int rank, Duration timeout);

  void check_usable() const;
  [[noreturn]] void fail(const char* what, int code);
  void finalize_at_exit(int status);

  const MpiApi& api_;
  const std::string name_;
  const Duration timeout_;
  const pid_t process_;
  std::atomic<bool> broken_ = false;

  std::mutex mutex_;  // for MPI, and for the right to block
  std::weak_ptr<void> right_to_block_;

  std::mutex kept_mutex_;  // apart, so that giving up never waits for a blocked call
  std::vector<std::shared_ptr<void>> kept_;
};

}  // namespace stepwell
