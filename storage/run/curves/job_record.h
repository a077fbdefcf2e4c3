#pragma once

#include <optional>

#include "storage/run/curves/history.h"
#include "storage/run/curves/ledger.h"
#include "storage/run/log/run_state.h"
#include "storage/stores/store.h"

namespace stepwell {

inline constexpr std::string_view kJobsFolder = "jobs";
inline constexpr std::uint64_t kMaxJobRecordBytes = kMiB;
inline constexpr std::size_t kMaxStallsInRecord = 8;
inline constexpr std::size_t kMaxRegroupsInRecord = 16;

struct JobName {
  std::int64_t number = 0;  // above those of the jobs before it
  std::string owner;

  [[nodiscard]] std::string key() const;
};

// What a job says of itself, for people: no decision rests on it.
struct JobRecord {
  RunHistory::Job job;  // kRunning until it ends, and for good if it is killed
  std::int64_t steps = 0;
  std::optional<std::int64_t> training_unix_ms;  // when its start-up was over
  Duration loading{0};                           // its process's age at the claim; not stored
  Duration written_every{0};                     // not stored
  Metrics metrics;
  std::vector<RunStatus::Slow> slow;
  std::vector<std::string> blamed;      // the hosts that ended it, or would have if it was killed
  std::vector<std::string> lost_hosts;  // that its regroup goes on without; not stored

  // These cover the jobs before it too.
  RunStatus::Time time;
  std::string last_error;
  std::string failed_audit;  // the first
  Ledger ledger;
  bool has_own_ledger = true;            // false from a release that kept none
  std::vector<RunStatus::Stall> stalls;  // its own last few, after the last of an earlier job
  std::int64_t regroup_count = 0;
  std::vector<RunStatus::Regroup> regroups;  // the last few
};

// The run's latest checkpoint; zeros if there is none.
struct LatestSave {
  std::int64_t step = 0;
  std::int64_t unix_ms = 0;

  [[nodiscard]] static LatestSave of(const RunState& run);
};

// Oldest first.
[[nodiscard]] std::vector<JobName> list_jobs(Store& store);

void write_job_record(Store& store, const JobName& name, const JobRecord& record);

// Nothing if it is absent or torn.
[[nodiscard]] std::optional<JobRecord> read_job_record(Store& store, const JobName& name);

// The newest that can be read. If it has no ledger, one is worked out from the records before it.
[[nodiscard]] std::optional<JobRecord> read_last_job_record(Store& store,
                                                            const std::vector<JobName>& jobs);

// The ledger of a job that has ended, once the run has gone on from `resumed_step`.
[[nodiscard]] Ledger ledger_after(const JobRecord& ended, const LatestSave& latest,
                                  std::int64_t resumed_step);

// Makes `record`, which covers only its own job, cover those before it too. `latest` is as of
// that job's claim.
void inherit(JobRecord& record, const JobRecord& earlier, const LatestSave& latest);

// Zero if the clocks disagree, and bounded if one is far off.
[[nodiscard]] Duration time_between(std::int64_t earlier_unix_ms, std::int64_t later_unix_ms);

}  // namespace stepwell
