#pragma once

#include "launch/signals.h"
#include "tools/sweep/dispatcher.h"
#include "tools/sweep/links.h"
#include "tools/sweep/plan.h"

namespace stepwell::sweep {

// How soon a signal, or a trial that is due for another look, is noticed.
inline constexpr Duration kSweepPoll = std::chrono::milliseconds(20);

using ShowTally = std::function<void(const SweepTally&)>;

// Rank 0 makes the plan, hands the trials to its own slots and to those of the other ranks, shows
// the tally, and ends the others. Returns the exit status.
[[nodiscard]] int run(const std::function<SweepPlan()>& make_plan, const ShowTally& show);

// Any other rank runs what it is given. Returns the master's exit status.
[[nodiscard]] int serve_sweep(int rank, const SweepTerms& terms, SweepLinks& links,
                              SweepInbox& inbox, const launch::Signals& signals);

}  // namespace stepwell::sweep
