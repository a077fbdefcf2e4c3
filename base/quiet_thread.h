#pragma once

#include <csignal>
#include <thread>
#include <utility>

namespace stepwell {

// Starts a thread with all signals blocked, so that they reach the program's own threads.
template <typename Work>
[[nodiscard]] std::thread start_quiet_thread(Work work) {
  struct BlockedSignals {
    BlockedSignals() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before{};
  } const blocked;
  return std::thread(std::move(work));
}

}  // namespace stepwell
