#pragma once

#include <map>
#include <string>
#include <vector>

#include "launch/plan.h"
#include "launch/stop_request.h"

namespace stepwell::launch {

// Tries the hosts one by one, since mpirun can hang on one that is down, and often does not say
// which. Returns why, for each that cannot be used. Gives up early on a stop request.
[[nodiscard]] std::map<std::string, std::string> find_unreachable(
    const LaunchPlan& plan, const std::vector<std::string>& hosts, StopRequest& stop);

}  // namespace stepwell::launch
