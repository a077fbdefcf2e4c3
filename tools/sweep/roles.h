#pragma once

#include "launch/signals.h"
#include "tools/sweep/dispatcher.h"
#include "tools/sweep/links.h"
#include "tools/sweep/plan.h"

namespace stepwell::sweep {

using ShowTally = std::function<void(const SweepTally&)>;

// Rank 0 makes the plan, hands the trials to its own slots and to those of the other ranks, shows
// the tally, and ends the others. Returns the exit status.
[[nodiscard]] int run(const std::function<SweepPlan()>& make_plan, const ShowTally& show);

}  // namespace stepwell::sweep
