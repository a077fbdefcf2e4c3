#pragma once

#include <stepwell/keep.h>

#include <string>

namespace stepwell::sweep {

// A folder's name such as "optimizer.lr=0.001,seed=2". Where that would be long, or would need
// quoting or letter case to tell trials apart, it is simplified and ends in a hash of the values.
[[nodiscard]] std::string trial_name(const Settings& params);

}  // namespace stepwell::sweep
