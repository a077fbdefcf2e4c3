#pragma once

#include <stepwell/keep.h>

#include <string>

namespace stepwell::sweep {

// A JSON object, in which values that are spelled as JSON numbers, lists or booleans are those.
[[nodiscard]] std::string params_to_json(const Settings& params);

}  // namespace stepwell::sweep
