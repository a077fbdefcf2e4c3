#pragma once

#include <optional>
#include <string>

#include "transport/communicator.h"
#include "transport/meeting/launcher.h"

namespace stepwell {

// Group::from_launcher, with a wait for the other ranks that `poll` can end unless it is MPI's.
[[nodiscard]] Group launched_group(Duration timeout, const Poll& poll);

// What Group::from_launcher would use. Finding out starts no MPI and waits for no rank.
struct StartDescription {
  std::optional<Launcher> launcher;  // nothing if this process is alone
  std::string mpi;                   // such as "Open MPI v4.1.4"; empty if no module can be loaded
  std::string why_no_mpi;            // empty if it would be used, or for a process alone could be
  std::string meeting;               // how the ranks would meet, such as "through MPI"
};

// Throws kInvalid where Group::from_launcher would.
[[nodiscard]] StartDescription describe_start();

}  // namespace stepwell
