#include "worker/curves/recorder.h"

#include <unistd.h>

#include <condition_variable>
#include <ctime>
#include <mutex>

#include "base/error.h"
#include "coordinator/audit.h"
#include "storage/run/curves/score_curves.h"
#include "storage/run/curves/training_curves.h"

namespace stepwell {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFlushPatience = 5s;
constexpr std::size_t kPointsWorthWaking = 50'000;
constexpr std::size_t kMaxWaitingPoints = 500'000;
constexpr std::size_t kMaxCurves = 10'000;
constexpr std::size_t kMaxNewest = 100;
constexpr std::size_t kMaxCarriedRows = 4096;

Duration write_interval(const Store& store) { return store.is_local() ? 1s : 10s; }

Duration age_of(const entry::Process& self) {
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  const Duration started = self.start_ticks * (Duration(1s) / sysconf(_SC_CLK_TCK));
  return std::max(std::chrono::seconds(now.tv_sec) + Duration(now.tv_nsec) - started, Duration(0));
}

// The last step whose scores still hold, if the job has not simply gone on from the newest save.
std::optional<std::int64_t> last_good_score(const RunState& run, const CheckpointId& resumed,
                                            bool was_copy) {
  std::optional<std::int64_t> last = was_copy ? std::optional(resumed.step) : std::nullopt;
  bool later = false;
  for (const CheckpointRecord& checkpoint : run.checkpoints) {
    const CheckpointId& id = checkpoint.published.id;
    if (later) last = std::min(last.value_or(resumed.step), id.step - 1);
    later = later || id == resumed;
  }
  return last;
}

}  // namespace

class Recorder::Shared {
 public:
  Shared(std::shared_ptr<Store> run_store, Env run_env, Past run_past, const RunState& run,
         Duration rank_timeout)
      : store(std::move(run_store)),
        env(std::move(run_env)),
        past(std::move(run_past)),
        // The log of a copy is shorter than the one that numbered its jobs.
        name{std::max(run.sequence, past.jobs.empty() ? 0 : past.jobs.back().number + 1),
             run.claim->owner},
        ledger(run.claim->ranks, rank_timeout, began),
        latest_(LatestSave::of(run)),
        record_due_(began + write_interval(*store)) {}

  // True if the writer should be woken. `mutex` is held.
  bool add(std::int64_t step, Metrics values) {
    if (values.empty() || waiting_points + values.size() > kMaxWaitingPoints) {
      dropped_ += values.size();
      return false;
    }
    const bool was_few = waiting_points < kPointsWorthWaking;
    waiting_points += values.size();
    rows_.push_back({step, env.clock->unix_ms(), std::move(values)});
    return was_few && waiting_points >= kPointsWorthWaking;
  }

  // `mutex` is held.
  [[nodiscard]] Metrics newest() const {
    Metrics all;
    for (const Metrics* values : {&logged, &saved}) {
      for (auto it = values->begin(); it != values->end() && all.size() < kMaxNewest; ++it) {
        all.insert(*it);
      }
    }
    return all;
  }

  // `mutex` is held.
  [[nodiscard]] std::vector<CurveRow> unstored() const {
    std::vector<CurveRow> newest;
    for (const auto* rows : {&rows_, &unconfirmed}) {
      const std::size_t count = std::min(rows->size(), kMaxCarriedRows - newest.size());
      newest.insert(newest.begin(), rows->end() - static_cast<std::ptrdiff_t>(count), rows->end());
    }
    return newest;
  }

  // With `settle`, also replaces what earlier jobs left past the resume when there is no point yet.
  void write_curves(bool settle) {
    std::unique_lock lock(mutex);
    if (stopped || !curves) return;
    // Rows that could not be taken still count as waiting.
    if (in_hand_.empty()) {
      unconfirmed = unstored();
      in_hand_.swap(rows_);
      waiting_points = 0;
    }
    const bool more = !rows_.empty();
    const bool warn = dropped_ > 0 && !std::exchange(warned_of_drops_, true);
    lock.unlock();
    if (warn) {
      env.log.warn("points are left out of the curves, as {} already wait for storage",
                   kMaxWaitingPoints);
    }
    if (in_hand_.empty() && !settle && !curves_failing_) return;
    attempt("write the curves", curves_failing_, [&] { curves->write(in_hand_); });
    if (curves_failing_) return;
    lock.lock();
    unconfirmed.clear();
    lock.unlock();
    if (more) write_curves(settle);
  }

  void write_record(bool at_once) {
    const Instant now = env.clock->now();
    if (!at_once && now < record_due_) return;
    record_due_ = now + (write_interval(*store) / 2);
    attempt("write the job's record", record_failing_, [&] {
      if (!knows_earlier_) earlier_ = read_last_job_record(*store, past.jobs);
      knows_earlier_ = true;
      std::optional<JobRecord> current = own_record();
      if (!current) return;
      if (earlier_) inherit(*current, *earlier_, latest_);
      write_job_record(*store, name, *current);
    });
  }

  void undo_scores(std::int64_t last_good) {
    bool failing = false;
    attempt("take the undone scores out of the curves", failing, [&] {
      RunLog log(store, env);
      for (const auto& [folder, evaluator] : list_score_folders(*store)) {
        ScoreCurves(store, env, folder).update(log, last_good);
      }
    });
  }

  const std::shared_ptr<Store> store;
  const Env env;
  const Past past;
  const JobName name;
  const std::int64_t began_unix_ms = env.clock->unix_ms();
  const Instant began = env.clock->now();

  mutable std::mutex mutex;  // for all down to `stopped`
  std::condition_variable flushed;
  JobRecord record;  // this job's own part
  JobLedger ledger;
  Instant paused_at;
  std::optional<Instant> ended_at;
  Metrics logged;
  Metrics saved;
  std::size_t waiting_points = 0;
  std::vector<CurveRow> unconfirmed;  // the last of those that `curves` has been given
  std::uint64_t flushes_asked = 0;
  std::uint64_t flushes_done = 0;
  bool stalled = false;
  std::optional<TrainingCurves> curves;  // once made, the writing thread's own
  bool stopped = false;

 private:
  std::optional<JobRecord> own_record() const {
    const std::lock_guard lock(mutex);
    if (stopped) return std::nullopt;
    const Instant now = ended_at.value_or(env.clock->now());
    JobRecord own = record;
    own.job.began_unix_ms = began_unix_ms;
    if (!ended_at) own.job.last_seen_unix_ms = env.clock->unix_ms();
    own.metrics = newest();
    own.time.total = now - began;
    ledger.describe(now, own);
    return own;
  }

  template <typename Work>
  void attempt(std::string_view what, bool& failing, Work work) {
    try {
      work();
      failing = false;
    } catch (...) {
      const Error error = current_error();
      if (std::exchange(failing, true) || error.code() == ErrorCode::kInterrupted) return;
      env.log.warn("could not {}: {}", what, error.what());
    }
  }

  const LatestSave latest_;

  // Under `mutex`.
  std::vector<CurveRow> rows_;
  std::size_t dropped_ = 0;

  // The writing thread's own.
  std::vector<CurveRow> in_hand_;
  std::optional<JobRecord> earlier_;
  bool knows_earlier_ = false;
  Instant record_due_;
  bool curves_failing_ = false;
  bool record_failing_ = false;
  bool warned_of_drops_ = false;
};

Recorder::Past Recorder::Past::of(Store& store, const Env& env, const RunState& run) {
  Past past{.is_copy = run.is_copy()};
  try {
    if (run.claim) past.jobs = list_jobs(store);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInterrupted) throw;
    env.log.warn("the run's times are counted anew, as its jobs cannot be listed: {}",
                 error.what());
  }
  return past;
}

Recorder::Recorder(std::shared_ptr<Store> store, Env env, Past past, const RunState& run,
                   std::int64_t steps, Duration rank_timeout)
    : shared_(std::make_shared<Shared>(std::move(store), std::move(env), std::move(past), run,
                                       rank_timeout)) {
  shared_->record = {.job = {.process = run.claim->process.str(),
                             .ranks = run.claim->ranks,
                             .end = RunHistory::Job::End::kRunning},
                     .steps = steps,
                     .loading = age_of(run.claim->process),
                     .written_every = write_interval(*shared_->store)};
  thread_.when_idle(write_interval(*shared_->store), [shared = shared_] {
    shared->write_curves(false);
    shared->write_record(false);
  });
}

void Recorder::begin_restoring() {
  const std::lock_guard lock(shared_->mutex);
  shared_->ledger.begin_restoring(shared_->env.clock->now());
}

void Recorder::begin_training(const RunState& run, const std::optional<CheckpointId>& resumed) {
  Shared& s = *shared_;
  {
    const std::lock_guard lock(s.mutex);
    s.record.job.first_step = s.record.job.last_step = resumed ? resumed->step : 0;
    s.record.training_unix_ms = s.env.clock->unix_ms();
    s.ledger.begin_training(s.record.job.first_step, s.env.clock->now());
    s.curves.emplace(s.store, s.env, s.name.number, s.name.owner, resumed, s.unconfirmed);
  }
  const auto last_good = resumed ? last_good_score(run, *resumed, s.past.is_copy) : std::nullopt;
  thread_.post([shared = shared_, last_good] {
    shared->write_record(true);
    if (last_good) shared->undo_scores(*last_good);
  });
}

std::vector<CurveRow> Recorder::unstored_points() const {
  const std::lock_guard lock(shared_->mutex);
  return shared_->unstored();
}

void Recorder::go_on_from_memory(std::vector<CurveRow> points) {
  const std::lock_guard lock(shared_->mutex);
  shared_->record.job.from_memory = true;
  shared_->unconfirmed = std::move(points);
}

void Recorder::go_on_after_regroup(const RunState& run, std::int64_t step, std::string change,
                                   std::vector<std::string> lost_hosts) {
  {
    const std::lock_guard lock(shared_->mutex);
    JobRecord& record = shared_->record;
    record.regroup_count = 1;
    record.regroups = {{shared_->began_unix_ms, step, record.job.ranks, change}};
    record.job.regroup = std::move(change);
    record.lost_hosts = std::move(lost_hosts);
  }
  begin_training(run, CheckpointId{.step = step});
}

void Recorder::log(std::int64_t step, Metrics values) {
  std::unique_lock lock(shared_->mutex);
  for (const auto& [name, value] : values) {
    if (shared_->logged.size() >= kMaxCurves && !shared_->logged.contains(name)) {
      throw make_error(ErrorCode::kInvalid,
                       "cannot log '{}': a job has at most {} curves, so keep steps and other "
                       "changing values out of their names",
                       name, kMaxCurves);
    }
    shared_->logged[name] = value;
  }
  const bool wake = shared_->add(step, std::move(values));
  lock.unlock();
  if (!wake) return;
  thread_.post([shared = shared_] {
    shared->write_curves(false);
    shared->write_record(false);
  });
}

void Recorder::log_saved(std::int64_t step, const Metrics& values) {
  const std::lock_guard lock(shared_->mutex);
  shared_->ledger.save_begun(step);
  shared_->saved = values;
  std::erase_if(shared_->saved, [&](const auto& value) {
    return value.first.empty() || shared_->logged.contains(value.first);
  });
  shared_->add(step, shared_->saved);
}

void Recorder::begin_save_pause() {
  const std::lock_guard lock(shared_->mutex);
  shared_->paused_at = shared_->env.clock->now();
  shared_->ledger.begin_pause(shared_->paused_at);
}

void Recorder::end_save_pause(bool for_memory) {
  const std::lock_guard lock(shared_->mutex);
  const Instant now = shared_->env.clock->now();
  shared_->record.time.lost_to_saves += now - shared_->paused_at;
  if (!shared_->ended_at) shared_->ledger.end_pause(now, for_memory);
}

std::optional<RunStatus::Stall> Recorder::observe(JobLedger::Tick tick,
                                                  const std::string& save_error) {
  const std::lock_guard lock(shared_->mutex);
  if (shared_->ended_at) return std::nullopt;
  JobRecord& record = shared_->record;
  record.job.last_step = std::max(record.job.last_step, tick.step);
  if (!save_error.empty()) record.last_error = "a save failed: " + save_error;
  shared_->ledger.observe(std::move(tick), shared_->env.clock->now());
  return shared_->ledger.stall();
}

void Recorder::blame(std::vector<std::string> hosts, std::optional<RunStatus::Stall> silence) {
  const std::lock_guard lock(shared_->mutex);
  shared_->ledger.fail(std::move(hosts), std::move(silence), shared_->env.clock->now());
}

Metrics Recorder::newest() const {
  const std::lock_guard lock(shared_->mutex);
  return shared_->newest();
}

void Recorder::flush() {
  std::unique_lock lock(shared_->mutex);
  // One wait is enough for storage that hangs.
  if (shared_->stalled) return;
  const std::uint64_t ticket = ++shared_->flushes_asked;
  thread_.post([shared = shared_, ticket] {
    shared->write_curves(true);
    {
      const std::lock_guard done(shared->mutex);
      shared->flushes_done = ticket;
      shared->stalled = false;
    }
    shared->flushed.notify_all();
    shared->write_record(false);
  });
  if (shared_->flushed.wait_for(lock, kFlushPatience,
                                [&] { return shared_->flushes_done >= ticket; })) {
    return;
  }
  shared_->stalled = true;
  lock.unlock();
  shared_->env.log.warn("{} has not taken the curves within {}, so the job goes on without waiting",
                        shared_->store->url(kCurvesFolder), format_duration(kFlushPatience));
}

void Recorder::close(RunHistory::Job::End end, std::int64_t step, std::string error,
                     std::function<void()> done) {
  {
    const std::lock_guard lock(shared_->mutex);
    JobRecord& record = shared_->record;
    shared_->ended_at = shared_->env.clock->now();
    record.job.last_seen_unix_ms = shared_->env.clock->unix_ms();
    record.job.end = end;
    record.job.last_step = std::max(record.job.last_step, step);
    if (!error.empty()) record.last_error = error;
    if (is_failed_audit(error)) record.failed_audit = error;
    record.job.error = std::move(error);
  }
  thread_.post([shared = shared_, done = std::move(done)] {
    shared->write_curves(false);
    shared->write_record(true);
    {
      const std::lock_guard lock(shared->mutex);
      shared->stopped = shared->record.job.end == RunHistory::Job::End::kFailed;
    }
    if (done) done();
  });
}

void Recorder::stop() {
  const std::lock_guard lock(shared_->mutex);
  shared_->stopped = true;
}

}  // namespace stepwell
