#pragma once

#include <string>

namespace stepwell::launch {

// The command of the stepwell program that runs a keeper. It is not for people.
inline constexpr std::string_view kKeeperCommand = "keep-snapshots";

// Holds this host's snapshots until `launch` has ended or falls silent. Then it ends the process.
[[noreturn]] void run_keeper(const std::string& id);

}  // namespace stepwell::launch
