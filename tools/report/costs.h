#pragma once

#include "storage/run/curves/history.h"
#include "tools/report/html.h"

// The parts of a run's page that say what it has lost, and to whom. Each is empty if there is
// nothing to show.
namespace stepwell::report {

[[nodiscard]] Html costs_section(const RunStatus& status);
[[nodiscard]] Html stalls_section(const std::vector<RunStatus::Stall>& stalls);

}  // namespace stepwell::report
