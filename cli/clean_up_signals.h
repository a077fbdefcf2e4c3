#pragma once

#include <csignal>
#include <vector>

namespace stepwell::cli {

// The signals at which a command with temporary files removes them before it ends.
inline std::vector<int> signals_to_clean_up_after() {
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler == SIG_IGN) return {SIGINT, SIGTERM};  // under nohup
  return {SIGINT, SIGTERM, SIGHUP};
}

}  // namespace stepwell::cli
