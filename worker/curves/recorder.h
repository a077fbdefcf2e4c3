#pragma once

#include <functional>
#include <memory>

#include "base/checkpoint_id.h"
#include "storage/run/curves/event_file.h"
#include "storage/run/curves/job_record.h"
#include "storage/run/log/run_state.h"
#include "worker/curves/job_ledger.h"
#include "worker/task_thread.h"

namespace stepwell {

// Writes the job's curves and its record, on a thread of its own on rank 0. Its failures are only
// warnings. Any thread may call it, and only the calls that say so wait.
class Recorder {
 public:
  // What a job must find out before it claims the run. Later, a job that had been replaced
  // meanwhile would take its place behind its successor.
  struct Past {
    std::vector<JobName> jobs;
    bool is_copy = false;

    [[nodiscard]] static Past of(Store& store, const Env& env, const RunState& run);
  };

  // `run` ends with this job's claim.
  Recorder(std::shared_ptr<Store> store, Env env, Past past, const RunState& run,
           std::int64_t steps, Duration rank_timeout);

  void begin_restoring();
  void begin_training(const RunState& run, const std::optional<CheckpointId>& resumed);

  // A snapshot in memory takes the newest points along that may not be stored yet, and a job that
  // goes on from it hands them back before `begin_training`.
  [[nodiscard]] std::vector<CurveRow> unstored_points() const;
  void go_on_from_memory(std::vector<CurveRow> points);

  // In place of `begin_training`.
  void go_on_after_regroup(const RunState& run, std::int64_t step, std::string change,
                           std::vector<std::string> lost_hosts);

  void log(std::int64_t step, Metrics values);

  // A save begins. Takes those of its metrics that the job does not log itself.
  void log_saved(std::int64_t step, const Metrics& values);

  // Around the time that the training thread gives to saving.
  void begin_save_pause();
  void end_save_pause(bool for_memory = false);

  // Returns the stall as it is recorded, if there is one.
  std::optional<RunStatus::Stall> observe(JobLedger::Tick tick, const std::string& save_error);

  // As JobLedger::fail; before `close`.
  void blame(std::vector<std::string> hosts, std::optional<RunStatus::Stall> silence);

  // The newest value of each curve, or of the first hundred.
  [[nodiscard]] Metrics newest() const;

  // Waits a few seconds at most for the points so far to be stored.
  void flush();

  // Stores the rest, and calls `done` on its own thread.
  void close(RunHistory::Job::End end, std::int64_t step, std::string error,
             std::function<void()> done = {});

  // For a job that was replaced.
  void stop();

 private:
  class Shared;
  std::shared_ptr<Shared> shared_;
  TaskThread thread_;
};

}  // namespace stepwell
