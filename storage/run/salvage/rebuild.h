#pragma once

#include <memory>
#include <optional>

#include "storage/run/log/run_state.h"
#include "storage/stores/store.h"

namespace stepwell {

struct RebuiltRun {
  RunState state;  // as of the log's last entry
  std::string head_checksum;
};

// Salvages in memory a run whose log has lost its oldest entries. Nothing if it has a bad entry,
// still has its first, shows no checkpoint, or does not lead past `known`, an earlier state of it.
[[nodiscard]] std::optional<RebuiltRun> rebuild_purged_run(const std::shared_ptr<Store>& store,
                                                           const Env& env, const RunState& known);

}  // namespace stepwell
