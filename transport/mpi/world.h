#pragma once

#include <memory>
#include <string>

#include "transport/communicator.h"
#include "transport/mpi/module.h"

namespace stepwell {

// Equal for processes that have the same host name, kernel and loopback interface.
[[nodiscard]] std::string host_identity();

// All ranks that the launcher started. Those that pass the same `host` count as one host. Throws
// kUnsupported if MPI does not see them, as it would not under another MPI's launcher.
[[nodiscard]] std::shared_ptr<Communicator> open_mpi_world(const MpiModule& module,
                                                           const Launcher& launcher,
                                                           const std::string& host,
                                                           Duration timeout);

}  // namespace stepwell
