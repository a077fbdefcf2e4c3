#include "storage/run/curves/job_record.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/log/fields.h"

namespace stepwell {
namespace {

using JobEnd = RunHistory::Job::End;

// In the order of JobEnd.
constexpr std::array<std::string_view, 4> kEndNames{"", "completed", "stopped", "failed"};
constexpr std::size_t kMaxErrorBytes = 4 * kKiB;

JobRecord decode_job(const Fields& in) {
  const auto end = std::ranges::find(kEndNames, in.text("outcome")) - kEndNames.begin();
  if (end == std::ssize(kEndNames)) Fields::refuse("outcome");
  return {.job = {.process = in.name("process"),
                  .ranks = in.small_integer("ranks"),
                  .began_unix_ms = in.integer("began_ms"),
                  .last_seen_unix_ms = in.integer("time_ms"),
                  .first_step = in.integer("first_step"),
                  .last_step = in.integer("step"),
                  .end = static_cast<JobEnd>(end),
                  .error = in.text("error")},
          .steps = in.integer("steps"),
          .training_unix_ms =
              in.has("training_ms") ? std::optional(in.integer("training_ms")) : std::nullopt,
          .metrics = in.metrics("metrics"),
          .time = {in.milliseconds("total_ms"), in.milliseconds("saves_ms"),
                   in.milliseconds("restarts_ms"), in.integer("restarts")},
          .last_error = in.text("last_error")};
}

}  // namespace

std::string JobName::key() const {
  return fmt::format("{}/{:012}-{}.json", kJobsFolder, number, owner);
}

std::vector<JobName> list_jobs(Store& store) {
  constexpr std::size_t kDigits = 12;
  std::vector<JobName> jobs;
  for (const ListItem& item : store.list(kJobsFolder, {})) {
    if (item.is_folder || item.name.size() <= kDigits) continue;
    JobName job{parse_integer(item.name.substr(0, kDigits)).value_or(0),
                item.name.substr(kDigits + 1, kOwnerTokenDigits)};
    const std::string key = fmt::format("{}/{}", kJobsFolder, item.name);
    if (job.key() == key && is_valid_key(key)) jobs.push_back(std::move(job));
  }
  return jobs;
}

void write_job_record(Store& store, const JobName& name, const JobRecord& record) {
  const RunHistory::Job& job = record.job;
  Json out = Json::object();
  out["process"] = job.process;
  out["ranks"] = job.ranks;
  out["began_ms"] = job.began_unix_ms;
  if (record.training_unix_ms) out["training_ms"] = *record.training_unix_ms;
  out["time_ms"] = job.last_seen_unix_ms;
  out["first_step"] = job.first_step;
  out["step"] = job.last_step;
  out["steps"] = std::min(record.steps, Fields::kLargest);
  out["outcome"] = std::string(kEndNames.at(static_cast<std::size_t>(job.end)));
  out["error"] = job.error.substr(0, kMaxErrorBytes);
  out["metrics"] = metrics_to_json(record.metrics);
  out["total_ms"] = to_milliseconds(record.time.total);
  out["saves_ms"] = to_milliseconds(record.time.lost_to_saves);
  out["restarts_ms"] = to_milliseconds(record.time.lost_to_restarts);
  out["restarts"] = record.time.restarts;
  out["last_error"] = record.last_error.substr(0, kMaxErrorBytes);
  store.put(name.key(), dump_json(out) + '\n');
}

std::optional<JobRecord> read_job_record(Store& store, const JobName& name) {
  try {
    const std::optional<std::string> text = store.read(name.key(), kMaxJobRecordBytes);
    if (!text) return std::nullopt;
    return decode_job(Fields(parse_json(*text, ErrorCode::kDamaged, "a job's record")));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDamaged) throw;
    return std::nullopt;
  }
}

std::optional<JobRecord> read_last_job_record(Store& store, const std::vector<JobName>& jobs) {
  for (const JobName& job : std::views::reverse(jobs)) {
    if (std::optional<JobRecord> record = read_job_record(store, job)) return record;
  }
  return std::nullopt;
}

Duration time_between(std::int64_t earlier_unix_ms, std::int64_t later_unix_ms) {
  constexpr std::chrono::milliseconds kLongestGap = std::chrono::years(10);
  const double gap = static_cast<double>(later_unix_ms) - static_cast<double>(earlier_unix_ms);
  return std::chrono::milliseconds(
      static_cast<std::int64_t>(std::clamp(gap, 0.0, static_cast<double>(kLongestGap.count()))));
}

JobRecord inherit(const JobRecord& earlier, std::int64_t saved_unix_ms,
                  std::int64_t began_unix_ms) {
  const RunHistory::Job& job = earlier.job;
  JobRecord next{
      .metrics = earlier.metrics, .time = earlier.time, .last_error = earlier.last_error};
  ++next.time.restarts;
  if (job.end == JobEnd::kCompleted || job.end == JobEnd::kStopped) return next;

  const std::int64_t lost_since =
      std::max(saved_unix_ms, earlier.training_unix_ms.value_or(job.last_seen_unix_ms));
  next.time.total += time_between(job.last_seen_unix_ms, began_unix_ms);
  next.time.lost_to_restarts += time_between(lost_since, began_unix_ms);
  if (job.end == JobEnd::kRunning) {
    next.last_error = fmt::format("{} was killed, cut off or replaced; it was last seen at {}",
                                  job.process, format_time(job.last_seen_unix_ms));
  }
  return next;
}

}  // namespace stepwell
