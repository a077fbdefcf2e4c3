#pragma once

#include "storage/run/salvage/salvage.h"

namespace stepwell {

// A file-by-file copy of a live run can have a log that is newer than its folders. If the latest
// checkpoint is not whole, this takes back the newest whole one that was retired in its favour,
// unless one as new is still live.
void revive_predecessor(const std::shared_ptr<Store>& store, const Env& env, const LogRemains& log,
                        Salvage& salvage);

}  // namespace stepwell
