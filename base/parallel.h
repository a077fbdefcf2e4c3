#pragma once

#include <functional>

#include "base/env.h"

namespace stepwell {

// Calls `task` for each index below `count`, on up to `threads` threads, and throws the first
// failure once all have stopped. A task waits only on the clock that it is given, which ends its
// waits when another task fails or `clock` is interrupted.
void run_in_parallel(const Clock& clock, std::uint64_t count, std::uint64_t threads,
                     const std::function<void(std::uint64_t, const Clock&)>& task);

}  // namespace stepwell
