#pragma once

#include <memory>
#include <string>

#include "storage/stores/store.h"

namespace stepwell {

// A store in a folder on a local or network file system. `root` is absolute, with no slash at its
// end, and need not exist yet. Reads follow symbolic links; writes and removals follow none that
// lie inside `root`.
[[nodiscard]] std::shared_ptr<Store> open_posix_store(std::string root, const Env& env);

}  // namespace stepwell
