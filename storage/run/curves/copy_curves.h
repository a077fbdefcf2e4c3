#pragma once

#include "storage/stores/store.h"

namespace stepwell {

// Brings over the jobs' records and the event files that `to` lacks, or has only the start of.
void copy_curves(Store& from, Store& to, const Env& env);

}  // namespace stepwell
