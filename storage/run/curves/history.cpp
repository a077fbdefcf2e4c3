#include "storage/run/curves/history.h"

#include <algorithm>

#include "base/error.h"
#include "base/overloaded.h"
#include "base/parallel.h"
#include "storage/run/curves/job_record.h"
#include "storage/run/curves/score_curves.h"
#include "storage/run/log/codec.h"
#include "storage/run/log/log_files.h"
#include "storage/run/reading/reading.h"
#include "storage/run/reading/status.h"

namespace stepwell {
namespace {

using Fate = RunHistory::Save::Fate;
using End = RunHistory::Job::End;

constexpr std::uint64_t kLogReaders = 16;

// Summaries forget what was retired, so every entry is read.
std::vector<LogRecord> read_whole_log(Store& store, const Env& env, std::int64_t entries) {
  std::vector<LogRecord> records(static_cast<std::size_t>(entries));
  const auto fetch = [&](std::uint64_t index, const Clock& /*clock*/) {
    const std::string key = entry_key(static_cast<std::int64_t>(index) + 1);
    try {
      const std::optional<std::string> text = store.read(key, kMaxEntryBytes);
      if (text) records[index] = decode_entry(*text, store.url(key), WithSummary::kNo).record;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDamaged) throw;
    }
  };
  run_in_parallel(*env.clock, records.size(), store.is_local() ? 1 : kLogReaders, fetch);
  if (const auto lost = std::ranges::count(records, 0, &LogRecord::sequence); lost > 0) {
    env.log.warn(
        "the history of {} lacks {} of its log's entries, which were purged or are damaged",
        store.url(""), lost);
  }
  return records;
}

// Puts the jobs and saves together from the log, and from what the jobs said of themselves.
class Chronicle {
 public:
  void take(const LogRecord& record) {
    if (!record.change) return;
    now_ = record.unix_ms;
    std::visit(Overloaded{[&](const entry::Claim& claim) { on(claim, record.sequence); },
                          [&](const entry::Resume& resume) { on(resume); },
                          [&](const entry::Publish& publish) { on(publish); },
                          [&](const entry::Abandon& abandon) { on(abandon); },
                          [&](const entry::Retire& retire) { on(retire); },
                          [&](const entry::Finish& finish) { on(finish); }, [](const auto&) {}},
               *record.change);
  }

  void take(const JobName& name, const RunHistory::Job& told) {
    const auto [place, is_new] = jobs_.try_emplace(name.owner, name.number, told);
    place->second.first = name.number;
    RunHistory::Job& job = place->second.second;
    job.last_seen_unix_ms = std::max(job.last_seen_unix_ms, told.last_seen_unix_ms);
    job.last_step = std::max(job.last_step, told.last_step);
    job.from_memory = told.from_memory;
    job.regroup = told.regroup;
    if (told.from_memory || !told.regroup.empty()) job.first_step = told.first_step;
    if (is_new && job.end == End::kRunning) job.end = End::kVanished;
    if (job.end == End::kVanished && told.end == End::kFailed) {
      job.end = told.end;
      job.error = told.error;
    }
  }

  void finish(RunHistory& history) {
    std::multimap<std::int64_t, RunHistory::Job> in_order;
    for (auto& [owner, numbered] : jobs_) in_order.insert(std::move(numbered));
    for (auto& [number, job] : in_order) {
      if (!job.regroup.empty() && !history.jobs.empty()) {
        history.jobs.back().end = End::kRegrouped;
        history.jobs.back().error = job.regroup;
      }
      history.jobs.push_back(std::move(job));
    }
    history.saves = std::move(saves_);
  }

 private:
  // Null for the entries of `cp`, which writes under the jobs' tokens.
  RunHistory::Job* seen(const std::string& owner, std::int64_t step) {
    const auto found = jobs_.find(owner);
    if (found == jobs_.end()) return nullptr;
    RunHistory::Job& job = found->second.second;
    job.last_seen_unix_ms = std::max(job.last_seen_unix_ms, now_);
    job.last_step = std::max(job.last_step, step);
    return &job;
  }

  void on(const entry::Claim& claim, std::int64_t sequence) {
    if (!claim.copy_of.empty()) return;
    jobs_[claim.owner] = {sequence, {claim.process.str(), claim.ranks, now_, now_}};
  }

  void on(const entry::Resume& resume) {
    const std::int64_t step = resume.checkpoint ? resume.checkpoint->step : 0;
    if (RunHistory::Job* job = seen(resume.owner, step)) job->first_step = step;
    std::size_t later = 0;
    if (resume.checkpoint) {
      const auto found = places_.find(resume.checkpoint->str());
      if (found == places_.end()) return;
      saves_[found->second].fate = Fate::kKept;
      saves_[found->second].reason.clear();
      later = found->second + 1;
    }
    for (RunHistory::Save& save : std::span(saves_).subspan(later)) {
      if (save.fate == Fate::kFailed || save.fate == Fate::kPassedOver) continue;
      save.fate = Fate::kPassedOver;
      save.reason = resume.reasons.contains(save.id)
                        ? resume.reasons.at(save.id)
                        : fmt::format("a later job went back to step {}", step);
    }
  }

  void on(const entry::Publish& publish) {
    seen(publish.id.owner, publish.id.step);
    places_[publish.id.str()] = saves_.size();
    saves_.push_back({publish.id.str(), publish.id.step, now_, publish.bytes, publish.writer});
  }

  void on(const entry::Abandon& abandon) {
    seen(abandon.id.owner, abandon.id.step);
    saves_.push_back(
        {abandon.id.str(), abandon.id.step, now_, 0, 0, Fate::kFailed, abandon.reason});
  }

  void on(const entry::Retire& retire) {
    for (const CheckpointId& id : retire.ids) {
      const auto found = places_.find(id.str());
      if (found == places_.end() || saves_[found->second].fate != Fate::kKept) continue;
      saves_[found->second].fate = Fate::kRetired;
    }
  }

  void on(const entry::Finish& finish) {
    using Outcome = entry::Finish::Outcome;
    RunHistory::Job* job = seen(finish.owner, finish.step);
    if (job == nullptr) return;
    job->end = finish.outcome == Outcome::kCompleted ? End::kCompleted
               : finish.outcome == Outcome::kStopped ? End::kStopped
                                                     : End::kFailed;
    job->error = finish.message;
  }

  std::int64_t now_ = 0;
  std::map<std::string, std::pair<std::int64_t, RunHistory::Job>> jobs_;  // by owner, numbered
  std::vector<RunHistory::Save> saves_;
  std::map<std::string, std::size_t> places_;  // in `saves_`, by id
};

using PointsByName = std::map<std::string, std::vector<Curve::Point>>;

void add_points(PointsByName& curves, const CurveRow& row) {
  for (const auto& [name, value] : row.values) {
    std::vector<Curve::Point>& points = curves[name];
    while (!points.empty() && points.back().step >= row.step) points.pop_back();
    points.push_back({row.step, static_cast<float>(value)});
  }
}

std::vector<Curve> read_curves(const std::shared_ptr<Store>& store, const Env& env,
                               const RunState& state) {
  std::map<std::string, PointsByName> sources;  // by evaluator
  for (const EventFile& file : still_shown(list_event_files(*store, kTrainingFolder))) {
    for (const CurveRow& row : read_rows(*store, file)) add_points(sources[""], row);
  }
  std::map<std::string, std::string> folders = list_score_folders(*store);
  for (const CheckpointRecord& checkpoint : state.checkpoints) {
    for (const entry::Score& score : checkpoint.scores) {
      folders[score_folder(score.name)] = score.name;
    }
  }
  for (const auto& [folder, evaluator] : folders) {
    for (const auto& [step, row] : ScoreCurves(store, env, folder).read(state)) {
      add_points(sources[evaluator], row);
    }
  }
  std::vector<Curve> curves;
  for (auto& [evaluator, by_name] : sources) {
    for (auto& [name, points] : by_name) curves.push_back({name, evaluator, std::move(points)});
  }
  return curves;
}

}  // namespace

RunHistory read_history(const std::string& location) {
  const Env env = Env::system();
  const auto view = std::make_shared<RunView>(location, ReaderOptions{}, env, open_store);
  Store& store = *view->store();
  RunHistory history{.location = store.url(""), .status = Reading(view).status()};
  const RunState state = view->with_log([](const RunLog& log) { return log.state(); });
  if (!state.claim) {
    const bool damaged = history.status.state == RunStatus::State::kDamaged;
    throw Error(damaged ? ErrorCode::kDamaged : ErrorCode::kNotFound, history.status.explanation);
  }
  history.identity = state.claim->identity;

  Chronicle chronicle;
  for (const LogRecord& record : read_whole_log(store, env, state.sequence)) chronicle.take(record);
  std::map<std::int64_t, RunStatus::Stall> stalls;  // by their start, as records repeat them
  for (const JobName& name : list_jobs(store)) {
    std::optional<JobRecord> record = read_job_record(store, name);
    if (!record) continue;
    chronicle.take(name, record->job);
    for (RunStatus::Stall& stall : record->stalls) stalls[stall.since_unix_ms] = std::move(stall);
  }
  if (const auto& stall = history.status.stall) stalls[stall->since_unix_ms] = *stall;
  for (auto& [since, stall] : stalls) history.stalls.push_back(std::move(stall));
  chronicle.finish(history);
  if (has_live_owner(history.status.state) && !state.is_copy() && !history.jobs.empty()) {
    history.jobs.back().end = End::kRunning;
  }
  history.curves = read_curves(view->store(), env, state);
  return history;
}

}  // namespace stepwell
