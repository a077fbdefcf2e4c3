#pragma once

#include <unistd.h>

#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/logger.h"

namespace stepwell::launch {

// The job's output and our own lines, which share the terminal.
class Console {
 public:
  // Output that cannot be written is dropped: that is no reason to end days of training.
  void pass_on(int descriptor, std::string_view text) {
    if (text.empty()) return;
    if (descriptor == STDERR_FILENO) mid_line_ = !text.ends_with('\n');
    const int failure = write_fully(descriptor, text);
    if (failure != 0 && descriptor == STDOUT_FILENO && !std::exchange(warned_, true)) {
      log().warn("the job goes on, but its standard output cannot be written: {}",
                 errno_text(failure));
    }
  }

  // Moves below a progress bar first.
  [[nodiscard]] const Logger& log() {
    if (std::exchange(mid_line_, false)) write_fully(STDERR_FILENO, "\n");
    return log_;
  }

 private:
  Logger log_;
  bool mid_line_ = false;
  bool warned_ = false;
};

}  // namespace stepwell::launch
