#pragma once

#include <memory>
#include <vector>

#include "storage/run/log/run_state.h"
#include "storage/stores/store.h"
#include "tools/copy/copy.h"

namespace stepwell {

struct Salvage {
  RunState state;  // with no claim if nothing can be kept
  std::vector<CopyResult::Left> left;
};

// Works out a run's state from its manifests and what is left of its log, and writes nothing. The
// checkpoints' other files are checked only as they are copied.
[[nodiscard]] Salvage salvage_run(const std::shared_ptr<Store>& store, const Env& env);

}  // namespace stepwell
