#pragma once

#include <stepwell/trials.h>

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "storage/run/log/run_state.h"
#include "storage/stores/store.h"

namespace stepwell {

// A trial as it was read, before any rule is applied.
struct SurveyedTrial {
  Trial trial;  // with no score or checkpoint yet
  std::shared_ptr<Store> store;
  RunState run;
  bool swept = false;
  std::set<std::string> bad_ids{};  // checkpoints that did not verify
};

// Reads every trial under `root`, side by side. One that is damaged or forbidden is listed as such;
// any other failure of the store throws, since the best might be the one that was missed.
[[nodiscard]] std::vector<SurveyedTrial> survey_trials(const std::shared_ptr<Store>& root,
                                                       const Env& env);

// What `options` leave open follows from the runs' keep.best, or from the names of their metrics.
[[nodiscard]] std::optional<Best> choose_rule(const std::vector<SurveyedTrial>& trials,
                                              const RankOptions& options);

[[nodiscard]] std::set<std::string> metric_names(const std::vector<SurveyedTrial>& trials);

}  // namespace stepwell
