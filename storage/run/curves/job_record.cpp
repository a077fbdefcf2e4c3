#include "storage/run/curves/job_record.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/curves/stall_json.h"

namespace stepwell {
namespace {

using JobEnd = RunHistory::Job::End;
using Cause = Ledger::Cause;

// In the order of JobEnd.
constexpr std::array<std::string_view, 4> kEndNames{"", "completed", "stopped", "failed"};
constexpr std::size_t kMaxErrorBytes = 4 * kKiB;
constexpr std::size_t kMaxSlowHosts = 64;
// Each is a request, whenever such a run's status is asked for.
constexpr std::size_t kMaxRecordsWithoutLedger = 64;

JobRecord decode_job(const Fields& in) {
  const auto end = std::ranges::find(kEndNames, in.text("outcome")) - kEndNames.begin();
  if (end == std::ssize(kEndNames)) Fields::refuse("outcome");
  JobRecord record{.job = {.process = in.name("process"),
                           .ranks = in.small_integer("ranks"),
                           .began_unix_ms = in.integer("began_ms"),
                           .last_seen_unix_ms = in.integer("time_ms"),
                           .first_step = in.integer("first_step"),
                           .last_step = in.integer("step"),
                           .end = static_cast<JobEnd>(end),
                           .error = in.text("error"),
                           .from_memory = in.flag("from_memory"),
                           .regroup = in.text("regroup")},
                   .steps = in.integer("steps"),
                   .training_unix_ms = in.has("training_ms")
                                           ? std::optional(in.integer("training_ms"))
                                           : std::nullopt,
                   .metrics = in.metrics("metrics"),
                   .blamed = in.texts("blamed"),
                   .time = {in.milliseconds("total_ms"), in.milliseconds("saves_ms"),
                            in.milliseconds("restarts_ms"), in.integer("restarts")},
                   .last_error = in.text("last_error"),
                   .failed_audit = in.text("failed_audit"),
                   .has_own_ledger = in.has("ledger")};
  if (record.has_own_ledger) record.ledger = decode_ledger(in.object("ledger"));
  for (const Json& item : in.array("stalls")) record.stalls.push_back(decode_stall(Fields(item)));
  if (in.has("regroup_count")) record.regroup_count = in.integer("regroup_count");
  for (const Json& item : in.array("regroups")) {
    const Fields regroup(item);
    record.regroups.push_back({regroup.integer("time_ms"), regroup.integer("step"),
                               regroup.small_integer("ranks"), regroup.text("change")});
  }
  for (const Json& item : in.array("slow")) {
    const Fields slow(item);
    record.slow.push_back({slow.text("host"), decode_ranks(slow.array("ranks")),
                           slow.flag("whole_host"),
                           static_cast<double>(slow.integer("percent")) / 100});
  }
  return record;
}

bool ended_cleanly(const JobRecord& record) {
  return record.job.end == JobEnd::kCompleted || record.job.end == JobEnd::kStopped;
}

// A killed job may have saved after its last record.
std::int64_t last_sign_of(const JobRecord& ended, const LatestSave& latest) {
  const bool saved_later = ended.job.end == JobEnd::kRunning && latest.step > ended.job.last_step;
  return std::max(ended.job.last_seen_unix_ms, saved_later ? latest.unix_ms : 0);
}

// Puts the earlier jobs and the wait since in front of `record`'s own ledger.
void inherit_ledger(JobRecord& record, const JobRecord& earlier, const LatestSave& latest) {
  const Ledger own = std::move(record.ledger);
  Ledger& all = record.ledger;
  all =
      ledger_after(earlier, latest, record.training_unix_ms ? record.job.first_step : latest.step);
  const Duration gap = time_between(last_sign_of(earlier, latest), record.job.began_unix_ms);
  // A process that is older than the gap, such as a notebook's, was not started for this job.
  const Duration loading = record.loading < gap ? record.loading : Duration::zero();
  // Nobody holds ranks for a job that has stopped.
  const Spent wait = Spent::by(ended_cleanly(earlier) ? 0 : earlier.job.ranks, gap - loading);
  Spent restart = Spent::by(record.job.ranks, loading);
  all[Cause::kBetweenJobs] += wait;
  all[Cause::kStartUp] += restart;
  restart += wait;
  restart += own[Cause::kStartUp];
  restart += own[Cause::kRestoring];
  if (!ended_cleanly(earlier)) all.charge(earlier.blamed, restart);
  all.append(own);
}

// No step is done again, and the failure says nothing about how often to save.
void inherit_after_regroup(JobRecord& record, const JobRecord& earlier) {
  const Ledger own = std::exchange(record.ledger, earlier.ledger);
  Ledger& all = record.ledger;
  const Duration gap = time_between(earlier.job.last_seen_unix_ms, record.job.began_unix_ms);
  // A master that was lost had trained on, but at most until its next record was due.
  const bool trained_on = record.job.first_step > earlier.job.last_step + 1;
  const Spent between = Spent::by(earlier.job.ranks, std::min(gap, record.written_every));
  const Spent silence = Spent::by(earlier.job.ranks, gap - between.time);
  all[trained_on ? Cause::kTraining : Cause::kStartUp] += between;
  all[Cause::kStalls] += silence;
  Spent lost = own[Cause::kStartUp];
  lost += silence;
  if (!trained_on) lost += between;
  all.charge(record.lost_hosts, lost);
  for (const std::string& host : record.lost_hosts) ++all.hosts[host].failures;
  all.append(own);
  record.time.total += gap;
}

// From the totals that every release keeps. They tell nothing of restoring, stalls or slow ranks.
void estimate_ledger(JobRecord& record, const JobRecord* earlier) {
  const RunHistory::Job& job = record.job;
  const RunStatus::Time before = earlier != nullptr ? earlier->time : RunStatus::Time{};
  Duration left = record.time.total - before.total;
  if (earlier != nullptr && !ended_cleanly(*earlier)) {
    left -= time_between(earlier->job.last_seen_unix_ms, job.began_unix_ms);
  }
  const auto count = [&](Cause cause, Duration time) {
    time = std::max(std::min(time, left), Duration::zero());
    record.ledger[cause] += Spent::by(job.ranks, time);
    left -= time;
  };
  const Duration start_up =
      time_between(job.began_unix_ms, record.training_unix_ms.value_or(job.last_seen_unix_ms));
  const Duration since_save =
      std::max(record.time.lost_to_restarts - before.lost_to_restarts - start_up, Duration::zero());
  count(Cause::kStartUp, start_up);
  count(Cause::kSavePauses, record.time.lost_to_saves - before.lost_to_saves);
  if (earlier == nullptr) count(Cause::kStepsRedone, since_save);
  const bool trained = record.training_unix_ms.has_value();
  if (trained && earlier != nullptr) record.ledger.mark(job.first_step);
  count(Cause::kTraining, left);
  if (trained) record.ledger.mark(job.last_step);
  if (earlier == nullptr) return;
  inherit_ledger(record, *earlier,
                 {trained ? job.first_step : earlier->job.last_step,
                  job.began_unix_ms - (since_save / std::chrono::milliseconds(1))});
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
  if (!record.failed_audit.empty())
    out["failed_audit"] = record.failed_audit.substr(0, kMaxErrorBytes);
  if (job.from_memory) out["from_memory"] = true;
  if (!job.regroup.empty()) out["regroup"] = job.regroup.substr(0, kMaxErrorBytes);
  if (record.regroup_count > 0) out["regroup_count"] = record.regroup_count;
  for (const auto& [unix_ms, step, ranks, change] : record.regroups) {
    out["regroups"].push_back({{"time_ms", unix_ms},
                               {"step", step},
                               {"ranks", ranks},
                               {"change", change.substr(0, kMaxErrorBytes)}});
  }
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
  out["ledger"] = encode_ledger(record.ledger);
  out["blamed"] = encode_texts(record.blamed);
  for (const RunStatus::Slow& slow : record.slow) {
    if (out["slow"].size() == kMaxSlowHosts) break;
    out["slow"].push_back({{"host", slow.host},
                           {"ranks", encode_ranks(slow.ranks)},
                           {"whole_host", slow.whole_host},
                           {"percent", std::llround(slow.factor * 100)}});
  }
  Json& stalls = out["stalls"] = Json::array();
  for (const RunStatus::Stall& stall : record.stalls) stalls.push_back(encode_stall(stall));
  std::string text = dump_json(out);
  for (; text.size() >= kMaxJobRecordBytes && !stalls.empty(); text = dump_json(out)) {
    stalls.erase(stalls.begin());
  }
  store.put(name.key(), text + '\n');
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
  std::vector<JobRecord> records;  // the newest first
  for (const JobName& job : std::views::reverse(jobs)) {
    std::optional<JobRecord> record = read_job_record(store, job);
    if (!record) continue;
    records.push_back(std::move(*record));
    if (records.back().has_own_ledger || records.size() == kMaxRecordsWithoutLedger) break;
  }
  if (records.empty()) return std::nullopt;
  const JobRecord* earlier = nullptr;
  for (JobRecord& record : std::views::reverse(records)) {
    if (!record.has_own_ledger) estimate_ledger(record, earlier);
    if (record.stalls.empty() && earlier != nullptr) record.stalls = earlier->stalls;
    earlier = &record;
  }
  return std::move(records.front());
}

LatestSave LatestSave::of(const RunState& run) {
  const CheckpointRecord* latest = run.latest();
  return latest != nullptr ? LatestSave{latest->published.id.step, latest->unix_ms} : LatestSave{};
}

Duration time_between(std::int64_t earlier_unix_ms, std::int64_t later_unix_ms) {
  constexpr std::chrono::milliseconds kLongestGap = std::chrono::years(10);
  const double gap = static_cast<double>(later_unix_ms) - static_cast<double>(earlier_unix_ms);
  return std::chrono::milliseconds(
      static_cast<std::int64_t>(std::clamp(gap, 0.0, static_cast<double>(kLongestGap.count()))));
}

Ledger ledger_after(const JobRecord& ended, const LatestSave& latest, std::int64_t resumed_step) {
  const RunHistory::Job& job = ended.job;
  Ledger ledger = ended.ledger;
  if (ended_cleanly(ended)) {
    if (resumed_step < job.last_step) ledger.go_back_to(resumed_step);
    return ledger;
  }
  ledger[Cause::kTraining] +=
      Spent::by(job.ranks, time_between(job.last_seen_unix_ms, last_sign_of(ended, latest)));
  ledger.mark(latest.step);
  Spent lost;
  if (!ended.has_own_ledger && latest.step > job.first_step && latest.step <= job.last_step) {
    // It has no mark for its last save, but the time of that is known.
    const Duration unsaved = time_between(latest.unix_ms, job.last_seen_unix_ms);
    lost = ledger.reclassify(Cause::kStepsRedone, unsaved, unsaved);
    std::erase_if(ledger.marks, [&](const Ledger::Mark& it) { return it.step >= latest.step; });
    ledger.mark(latest.step);
  }
  lost += ledger.go_back_to(resumed_step);
  ledger.charge(ended.blamed, lost);
  for (const std::string& host : ended.blamed) ++ledger.hosts[host].failures;
  if (ended.training_unix_ms) ++ledger.failures;
  return ledger;
}

void inherit(JobRecord& record, const JobRecord& earlier, const LatestSave& latest) {
  const RunHistory::Job& job = earlier.job;
  const std::int64_t began_unix_ms = record.job.began_unix_ms;
  RunStatus::Time& time = record.time;
  time.total += earlier.time.total;
  time.lost_to_saves += earlier.time.lost_to_saves;
  time.lost_to_restarts = earlier.time.lost_to_restarts + record.ledger[Cause::kStartUp].time +
                          record.ledger[Cause::kRestoring].time;
  const bool regrouped = !record.job.regroup.empty();
  time.restarts = earlier.time.restarts + (regrouped ? 0 : 1);
  record.regroup_count += earlier.regroup_count;
  const std::size_t room = kMaxRegroupsInRecord - record.regroups.size();
  const auto kept = std::span(earlier.regroups).last(std::min(earlier.regroups.size(), room));
  record.regroups.insert(record.regroups.begin(), kept.begin(), kept.end());
  if (!ended_cleanly(earlier) && !regrouped) {
    const std::int64_t lost_since =
        record.job.from_memory
            ? job.last_seen_unix_ms
            : std::max(latest.unix_ms, earlier.training_unix_ms.value_or(job.last_seen_unix_ms));
    time.total += time_between(job.last_seen_unix_ms, began_unix_ms);
    time.lost_to_restarts += time_between(lost_since, began_unix_ms);
  }
  regrouped ? inherit_after_regroup(record, earlier) : inherit_ledger(record, earlier, latest);

  if (!earlier.failed_audit.empty()) record.failed_audit = earlier.failed_audit;
  if (record.metrics.empty()) record.metrics = earlier.metrics;
  if (!earlier.stalls.empty() && record.stalls.size() < kMaxStallsInRecord) {
    record.stalls.insert(record.stalls.begin(), earlier.stalls.back());
  }
  if (!record.last_error.empty()) return;
  record.last_error =
      job.end != JobEnd::kRunning || regrouped
          ? earlier.last_error
          : fmt::format("{} was killed, cut off or replaced; it was last seen at {}", job.process,
                        format_time(job.last_seen_unix_ms));
}

}  // namespace stepwell
