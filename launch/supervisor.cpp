#include "launch/supervisor.h"

#include <fmt/ranges.h>
#include <poll.h>

#include <array>
#include <csignal>

#include "base/error.h"

namespace stepwell::launch {

bool Supervisor::advance() {
  const auto any_open = [&] { return child_.output().is_open() || child_.errors().is_open(); };
  std::array<pollfd, 3> inputs{{{child_.output().descriptor(), POLLIN, 0},
                                {child_.errors().descriptor(), POLLIN, 0},
                                {options_.wake, POLLIN, 0}}};
  poll(inputs.data(), inputs.size(), any_open() ? 50 : 2);

  // Both are looked at before the last read, so that a slow sink costs no output.
  const SteadyClock::time_point now = SteadyClock::now();
  if (!ended_ && child_.status()) {
    ended_ = now;
    // A shell dies without passing the signal on.
    if (stop_ && stop_->reach == Reach::kCommandFirst) child_.signal_group(stop_->signal);
  }
  sink_(STDOUT_FILENO, child_.output().read());
  sink_(STDERR_FILENO, child_.errors().read());

  if (stop_ && (now >= stop_->deadline || (ended_ && stop_->reach == Reach::kGroup))) {
    child_.signal_group(SIGKILL);
    return false;
  }
  return !ended_ || (any_open() && (stop_ || now - *ended_ < options_.drain));
}

void Supervisor::stop(int signal, Duration patience, Reach reach) {
  const SteadyClock::time_point deadline = SteadyClock::now() + patience;
  if (!stop_) {
    reach == Reach::kGroup ? child_.signal_group(signal) : child_.signal(signal);
    stop_ = {signal, reach, deadline};
  }
  stop_->deadline = std::min(stop_->deadline, deadline);
}

std::string capture_output(const std::vector<std::string>& words, Duration limit) {
  std::string text;
  Supervisor command({words}, [&](int /*stream*/, std::string_view more) { text += more; }, {});
  const auto deadline = SteadyClock::now() + limit;
  while (command.advance()) {
    if (SteadyClock::now() < deadline) continue;
    throw make_error(ErrorCode::kTimeout, "`{}` did not end within {}", fmt::join(words, " "),
                     format_duration(limit));
  }
  const int status = command.child().status().value_or(1);
  if (status == 0) return text;
  throw make_error(ErrorCode::kFailed, "`{}` ended with {}: {}", fmt::join(words, " "),
                   describe_status(status), text);
}

}  // namespace stepwell::launch
