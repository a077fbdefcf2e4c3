#include "cli/progress.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <stepwell/text.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "base/descriptor.h"
#include "base/logger.h"
#include "base/machine.h"

namespace stepwell::cli {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kClearLine = "\r\x1b[K";

std::optional<int> width_of(int descriptor) {
  winsize size{};
  if (ioctl(descriptor, TIOCGWINSZ, &size) != 0) return std::nullopt;
  return size.ws_col;
}

// The width of the terminal that shows our standard error, if one does; 0 if it has none set.
std::optional<int> terminal_width() {
  if (const std::optional<int> width = width_of(STDERR_FILENO)) return width;

  // mpirun reads a rank's standard error from a pipe, and writes it to its own.
  const std::filesystem::path parent = fmt::format("/proc/{}", getppid());
  std::string name;
  std::ifstream(parent / "comm") >> name;
  const bool launcher =
      name.starts_with("mpirun") || name.starts_with("mpiexec") || name.ends_with("rterun");
  std::error_code ignored;
  const std::string device = std::filesystem::read_symlink(parent / "fd/2", ignored);
  if (!launcher || !(device.starts_with("/dev/pts/") || device.starts_with("/dev/tty")))
    return std::nullopt;
  const Descriptor terminal(open(device.c_str(), O_WRONLY | O_NOCTTY | O_NONBLOCK | O_CLOEXEC));
  return terminal ? width_of(terminal.get()) : 0;
}

bool wants_bar() {
  if (const auto asked = environment_variable("STEPWELL_PROGRESS")) return asked == "bar";
  return environment_variable("TERM") != "dumb" && terminal_width();
}

// Never as wide as the terminal: a line that wraps cannot be drawn over.
std::string with_bar(const std::string& text, double done) {
  const int width = terminal_width().value_or(0);
  const auto room = static_cast<std::size_t>(width > 0 ? width : 80) - 1;
  if (room < text.size() + 8) return text.substr(0, room);
  const std::size_t cells = std::min<std::size_t>(room - text.size() - 3, 40);
  const auto filled = static_cast<std::size_t>(done * static_cast<double>(cells));
  return fmt::format("[{:-<{}}] {}", std::string(filled, '#'), cells, text);
}

}  // namespace

Progress::Progress() : bar_(wants_bar()) {}

void Progress::log(LogLevel level, std::string_view message) {
  const std::scoped_lock lock(mutex_);
  // Also without a bar of our own, since rank 0's may be on the same terminal.
  if (bar_) write_fully(STDERR_FILENO, kClearLine);
  sink_(level, message);
  write_fully(STDERR_FILENO, drawn_);
}

void Progress::start(std::int64_t step) {
  first_step_ = step;
  started_ = Clock::now();
  next_ = started_ + (bar_ ? 0s : 5s);
}

void Progress::show(const State& state) {
  const Clock::time_point now = Clock::now();
  const std::chrono::duration<double> spent = now - started_;
  const auto left = std::min<std::chrono::duration<double>>(
      spent * (state.steps - state.step) / (state.step - first_step_), std::chrono::years(100));
  const std::string text =
      fmt::format("step {}/{} loss {:.4f} {:.0f} samples/s {} left, {}", state.step, state.steps,
                  state.loss, static_cast<double>(state.samples) / spent.count(),
                  format_duration(std::chrono::ceil<std::chrono::seconds>(left)),
                  state.checkpoint ? fmt::format("saved {}", *state.checkpoint) : "not saved");
  show(text, static_cast<double>(state.step) / static_cast<double>(state.steps));
}

void Progress::show(const std::string& text, double done) {
  const Clock::time_point now = Clock::now();
  if (!bar_) {
    // Often at first, when someone is still looking.
    next_ = now + std::min<Clock::duration>(now - started_, 60s);
    return log(LogLevel::kInfo, text);
  }
  next_ = now + 100ms;
  const std::scoped_lock lock(mutex_);
  drawn_ = with_bar(text, done);
  write_fully(STDERR_FILENO, fmt::format("{}{}", kClearLine, drawn_));
}

void Progress::stop() {
  const std::scoped_lock lock(mutex_);
  if (!drawn_.empty()) write_fully(STDERR_FILENO, kClearLine);
  drawn_.clear();
}

}  // namespace stepwell::cli
