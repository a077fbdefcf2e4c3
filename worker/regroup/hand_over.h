#pragma once

#include "transport/links.h"
#include "worker/generation.h"

// What goes from rank 0's memory to other ranks' in an elastic job.
namespace stepwell {

// Throws kInvalid for state that would not be whole without one of the ranks.
void check_state_outlives_a_rank(const TrackedState& state);

// Gives the tracked state to the ranks from `holders` on, as a checkpoint of one rank would. It
// passes along them in a chain, so that it leaves rank 0 once. A collective, between steps.
void hand_over_state(Links& links, int holders, LastingState& lasting, const Poll& poll);

// Gives every rank rank 0's metadata and side files in `news`, and its times, since any rank may be
// the next rank 0. A collective.
void spread_extras(Links& links, const CheckpointExtras& news, LastingState& lasting,
                   const Poll& poll);

}  // namespace stepwell
