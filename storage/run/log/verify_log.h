#pragma once

#include <string>
#include <vector>

#include "storage/stores/store.h"

namespace stepwell {

// Reads every entry and checks the chain. Returns all that is wrong, each naming its file.
// Given the entries that the state rests on, it only warns of others that are missing.
[[nodiscard]] std::vector<std::string> verify_log(Store& store, const Env& env,
                                                  const std::vector<std::int64_t>& needed = {});

}  // namespace stepwell
