#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "transport/control/interfaces.h"

namespace stepwell {

// A warning if this host has RDMA devices, or an interface that is faster than `used`; or else
// nothing. `classes` is /sys/class.
[[nodiscard]] std::string describe_faster_network(const std::string& used,
                                                  const std::vector<InterfaceAddress>& all,
                                                  const std::filesystem::path& classes);

}  // namespace stepwell
