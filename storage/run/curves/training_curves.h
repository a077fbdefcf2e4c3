#pragma once

#include "base/checkpoint_id.h"
#include "storage/run/curves/event_folder.h"

namespace stepwell {

// Writes a job's own curves, so that they go on from those that led to the checkpoint it resumed.
// For one thread.
class TrainingCurves {
 public:
  // `carried` are points up to `resumed` that the job before may not have stored.
  TrainingCurves(std::shared_ptr<Store> store, Env env, std::int64_t job, std::string owner,
                 std::optional<CheckpointId> resumed, std::vector<CurveRow> carried = {});

  // Takes the rows out of `rows`, unless it throws first. What it has taken and could not write
  // goes with the next call.
  void write(std::vector<CurveRow>& rows);

 private:
  // Opens the writer, unless there is nothing to write or replace. Returns the earlier points that
  // it must repeat.
  CurveTable take_over(bool has_rows);
  void drop_late_points(CurveRow& row, std::int64_t earliest);

  std::shared_ptr<Store> store_;
  Env env_;
  EventSource source_;
  std::optional<CheckpointId> resumed_;
  std::vector<CurveRow> carried_;
  std::optional<EventWriter> writer_;
  std::map<std::string, std::int64_t> last_steps_;  // by curve
  bool nothing_before_ = false;
  bool warned_of_order_ = false;
};

}  // namespace stepwell
