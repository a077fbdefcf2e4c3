#pragma once

#include <csignal>
#include <optional>

#include "launch/signals.h"

namespace stepwell::launch {

// What the signals sent to `launch` have asked for so far.
class StopRequest {
 public:
  explicit StopRequest(int stop_signal) : signals_({SIGUSR1, stop_signal}) {}

  // Sleeps until there is news, as Signals::wait does, and takes it in.
  void wait(Duration limit) {
    signals_.wait(limit);
    while (const std::optional<int> number = signals_.take()) {
      requested_ = true;
      // Schedulers repeat TERM; only a person presses Ctrl-C twice.
      if (*number == SIGINT) ++interrupts_;
    }
  }

  [[nodiscard]] int descriptor() const { return signals_.descriptor(); }
  [[nodiscard]] bool requested() const { return requested_; }
  [[nodiscard]] bool interrupted() const { return interrupts_ > 0; }
  [[nodiscard]] bool urgent() const { return interrupts_ > 1; }

 private:
  Signals signals_;
  bool requested_ = false;
  int interrupts_ = 0;
};

}  // namespace stepwell::launch
