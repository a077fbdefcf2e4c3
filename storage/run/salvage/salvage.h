#pragma once

#include <memory>
#include <vector>

#include "storage/run/log/run_state.h"
#include "storage/run/salvage/left_out.h"
#include "storage/run/salvage/log_remains.h"
#include "storage/stores/store.h"

namespace stepwell {

struct Salvage {
  RunState state;  // with no claim if nothing can be kept
  std::vector<LeftOut> left;
};

// Works out a run's state from its manifests and what is left of its log, and writes nothing. The
// checkpoints' other files are checked only as they are copied.
[[nodiscard]] Salvage salvage_run(const std::shared_ptr<Store>& store, const Env& env);

// The same from `log`, which was read after steps/ was listed as `folders`.
[[nodiscard]] Salvage salvage_from(const std::shared_ptr<Store>& store, const Env& env,
                                   const std::vector<ListItem>& folders, const LogRemains& log);

// The owner that wrote an entry; empty for a reader.
[[nodiscard]] std::string author_of(const entry::Change& change);

}  // namespace stepwell
