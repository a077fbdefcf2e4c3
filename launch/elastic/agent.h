#pragma once

#include <string>
#include <string_view>

namespace stepwell::launch {

// `stepwell launch-agent NUMBER` is for `launch` alone to run.
inline constexpr std::string_view kAgentCommand = "launch-agent";

// Starts and ends the members of an elastic job on this host, for as long as `launch` is there.
// Returns the exit status.
[[nodiscard]] int run_agent(const std::string& number);

}  // namespace stepwell::launch
