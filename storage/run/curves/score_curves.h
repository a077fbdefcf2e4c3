#pragma once

#include "storage/run/curves/event_folder.h"
#include "storage/run/log/run_log.h"

namespace stepwell {

// "curves/eval-NAME", with what a file name cannot hold escaped.
[[nodiscard]] std::string score_folder(std::string_view evaluator);

// The evaluators' folders that the run has, and the name that each stands for.
[[nodiscard]] std::map<std::string, std::string> list_score_folders(Store& store);

// One evaluator's curves. The log decides the points of live checkpoints, and the files remember
// those of retired ones. Several processes may keep one folder, and score in any order.
class ScoreCurves {
 public:
  ScoreCurves(std::shared_ptr<Store> store, Env env, std::string folder);

  // Brings the files up to date. What they have of retired checkpoints after `last_good` goes.
  void update(RunLog& log, std::int64_t last_good = std::numeric_limits<std::int64_t>::max());

  // What `update` would leave there.
  [[nodiscard]] CurveTable read(const RunState& state);

 private:
  struct Cached {
    std::uint64_t size = 0;
    std::vector<CurveRow> rows;
  };

  [[nodiscard]] CurveTable shown(const std::vector<EventFile>& files);
  [[nodiscard]] CurveTable wanted(CurveTable table, const RunState& state,
                                  std::int64_t last_good) const;

  std::shared_ptr<Store> store_;
  Env env_;
  std::string folder_;
  std::map<std::string, Cached> cache_;  // by key
  std::optional<EventWriter> writer_;
};

}  // namespace stepwell
