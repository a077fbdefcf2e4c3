#pragma once

#include <optional>

#include "storage/run/curves/history.h"
#include "storage/stores/store.h"

namespace stepwell {

inline constexpr std::string_view kJobsFolder = "jobs";
inline constexpr std::uint64_t kMaxJobRecordBytes = kMiB;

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
  Metrics metrics;

  // These cover the jobs before it too.
  RunStatus::Time time;
  std::string last_error;
};

// Oldest first.
[[nodiscard]] std::vector<JobName> list_jobs(Store& store);

void write_job_record(Store& store, const JobName& name, const JobRecord& record);

// Nothing if it is absent or torn.
[[nodiscard]] std::optional<JobRecord> read_job_record(Store& store, const JobName& name);

// The newest that can be read.
[[nodiscard]] std::optional<JobRecord> read_last_job_record(Store& store,
                                                            const std::vector<JobName>& jobs);

// What a job that begins at `began_unix_ms` carries over from the one before it, given when the
// run's latest checkpoint was published.
[[nodiscard]] JobRecord inherit(const JobRecord& earlier, std::int64_t saved_unix_ms,
                                std::int64_t began_unix_ms);

// Zero if the clocks disagree, and bounded if one is far off.
[[nodiscard]] Duration time_between(std::int64_t earlier_unix_ms, std::int64_t later_unix_ms);

}  // namespace stepwell
