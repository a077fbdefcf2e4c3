#include "cli/inspect/status_screen.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <thread>
#include <utility>

#include "base/logger.h"
#include "base/machine.h"
#include "cli/inspect/render.h"
#include "cli/output.h"

namespace stepwell::cli {
namespace {

bool output_is_screen() {
  return isatty(STDOUT_FILENO) == 1 && environment_variable("TERM") != "dumb";
}

// Drawn over the last frame, which flickers less than clearing first. What does not fit is left
// out, since scrolling would move the top.
std::string frame_of(std::string_view text) {
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_row == 0 || size.ws_col == 0) {
    size = {.ws_row = 24, .ws_col = 80};
  }
  std::string frame = "\x1b[H";
  std::size_t rows = 1;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    rows += 1 + (line.size() / size.ws_col);
    if (rows > size.ws_row) break;
    frame.append(line).append("\x1b[K\n");
  }
  return frame + "\x1b[J";
}

}  // namespace

int watch_status(RunReader& reader, Duration interval, bool json) {
  const bool screen = !json && output_is_screen();
  std::string shown;
  std::string failure;
  while (true) {
    const auto next = std::chrono::steady_clock::now() + interval;
    try {
      const RunStatus status = reader.status();
      const std::string text = json ? to_json(status) : to_text(status);
      if (screen) {
        print_result((shown.empty() ? "\x1b[2J" : "") + frame_of(text));
      } else if (text != shown) {
        print_result((shown.empty() || json ? "" : "\n") + text);
      }
      shown = text;
      failure.clear();
      if (status.state == RunStatus::State::kCompleted) return 0;
      if (status.state == RunStatus::State::kDamaged) return exit_status(ErrorCode::kDamaged);
    } catch (const Error& error) {
      // Storage may come back, and a run may be deleted and begun again.
      const bool passing = error.code() == ErrorCode::kStorage ||
                           error.code() == ErrorCode::kTimeout ||
                           error.code() == ErrorCode::kNotFound;
      if (!passing || shown.empty()) throw;
      if (std::exchange(failure, error.what()) != error.what()) {
        Logger().warn("the status is out of date: {}", error.what());
      }
    }
    std::this_thread::sleep_until(next);
  }
}

}  // namespace stepwell::cli
