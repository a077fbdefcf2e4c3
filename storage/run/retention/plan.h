#pragma once

#include <optional>
#include <string>
#include <vector>

#include "storage/run/log/run_state.h"

namespace stepwell {

struct RetentionPlan {
  std::vector<CheckpointId> retire;  // oldest first
  Settings unscored;                 // as in entry::Retire
  std::vector<std::string> pins;     // the tokens of those that alone keep a checkpoint
  bool held_back = false;            // by a pin or an evaluator
};

// What the retention rule of the newest claim does with a run. It also keeps `spare`.
[[nodiscard]] RetentionPlan plan_retention(const RunState& state, bool drop_passed_over,
                                           const std::optional<CheckpointId>& spare);

}  // namespace stepwell
