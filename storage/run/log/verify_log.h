#pragma once

#include <string>
#include <vector>

#include "storage/stores/store.h"

namespace stepwell {

// Reads every entry and checks the chain. Returns all that is wrong, each naming its file.
[[nodiscard]] std::vector<std::string> verify_log(Store& store, const Env& env);

}  // namespace stepwell
