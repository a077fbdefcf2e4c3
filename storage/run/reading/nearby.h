#pragma once

#include <string>
#include <vector>

#include "storage/run/reading/run_view.h"

namespace stepwell {

struct NearbyRuns {
  std::string around;               // the run that the location lies inside, if any
  std::vector<std::string> others;  // below it, then beside it with the most alike names first
};

// Looks around a location that holds no run, with a bounded number of requests. A place that cannot
// be read counts as holding none.
[[nodiscard]] NearbyRuns find_nearby_runs(const RunView& view);

}  // namespace stepwell
