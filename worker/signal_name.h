#pragma once

#include <string>

namespace stepwell {

// "SIGTERM", or "signal 40" for one that has no name.
[[nodiscard]] std::string signal_name(int signal);

}  // namespace stepwell
