#include "launch/signals.h"

#include <poll.h>
#include <sys/signalfd.h>

#include <algorithm>
#include <csignal>
#include <system_error>

namespace stepwell::launch {

Signals::Signals(const std::vector<int>& more) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : {SIGINT, SIGTERM, SIGCHLD}) sigaddset(&set, number);
  for (const int number : more) sigaddset(&set, number);
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&set, SIGHUP);
  // If our parent left it ignored, children would leave no exit status.
  std::signal(SIGCHLD, SIG_DFL);
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  descriptor_ = Descriptor(signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC));
  if (descriptor_.get() < 0) {
    throw std::system_error(errno, std::generic_category(), "cannot catch signals");
  }
}

std::optional<int> Signals::take() const {
  signalfd_siginfo info{};
  while (read(descriptor_.get(), &info, sizeof info) > 0) {
    if (info.ssi_signo != SIGCHLD) return static_cast<int>(info.ssi_signo);
  }
  return std::nullopt;
}

void Signals::wait(Duration limit) const {
  pollfd watched{descriptor(), POLLIN, 0};
  const Duration bounded = std::clamp<Duration>(limit, Duration(0), std::chrono::hours(1));
  poll(&watched, 1,
       static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(bounded).count()));
}

}  // namespace stepwell::launch
