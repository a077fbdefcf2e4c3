#pragma once

#include "base/interruption.h"
#include "tools/doctor/findings.h"

namespace stepwell {

// Checks the launcher and MPI. Returns the launcher's ranks, or this process alone if they cannot
// meet within `patience`.
[[nodiscard]] Group check_start(Duration patience, const Interruption& interruption,
                                Findings& findings);

// What would carry the sums to other hosts; for several ranks, after a sum.
void check_network(const Group& group, Findings& findings);

void check_limits(bool has_gpu, Findings& findings);

}  // namespace stepwell
