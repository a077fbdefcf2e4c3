#pragma once

#include "storage/run/log/run_state.h"
#include "storage/stores/store.h"

namespace stepwell {

// Keeps the log's reserve of disk space, unless the run is complete and has nothing left that `gc`
// could retire. Throws only kInterrupted.
void tend_reserve(Store& store, const RunState& run);

}  // namespace stepwell
