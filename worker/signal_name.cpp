#include "worker/signal_name.h"

#include <fmt/core.h>

#include <array>

namespace stepwell {

std::string signal_name(int signal) {
  // From 1, as Linux numbers them on x86 and Arm. glibc 2.28 has no sigabbrev_np.
  static constexpr std::array kNames{
      "HUP",  "INT",  "QUIT", "ILL",    "TRAP",   "ABRT",  "BUS",  "FPE",  "KILL", "USR1", "SEGV",
      "USR2", "PIPE", "ALRM", "TERM",   "STKFLT", "CHLD",  "CONT", "STOP", "TSTP", "TTIN", "TTOU",
      "URG",  "XCPU", "XFSZ", "VTALRM", "PROF",   "WINCH", "POLL", "PWR",  "SYS"};
  if (signal < 1 || signal > std::ssize(kNames)) return fmt::format("signal {}", signal);
  return fmt::format("SIG{}", kNames.at(signal - 1));
}

}  // namespace stepwell
