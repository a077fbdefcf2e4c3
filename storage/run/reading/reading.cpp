#include "storage/run/reading/reading.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/checkpoint/checkpoint_reader.h"
#include "storage/run/curves/job_record.h"
#include "storage/run/log/verify_log.h"
#include "storage/run/reading/status.h"
#include "storage/run/retention/collector.h"
#include "storage/run/retention/pin.h"

namespace stepwell {
namespace {

constexpr int kMaxLostRaces = 100;

// The failure of `action`, if it is one that retention or damage can cause.
std::optional<Error> loss_in(const std::function<void()>& action) {
  try {
    action();
    return std::nullopt;
  } catch (const Error& error) {
    const ErrorCode code = error.code();
    if (code == ErrorCode::kDamaged || code == ErrorCode::kNotFound ||
        code == ErrorCode::kStorage) {
      return error;
    }
    throw;
  }
}

// For the pins to lapse and then the grace to pass, with time to spare for the work in between.
Duration longest_wait(const RunState& state, const Store& store) {
  Duration pins{0};
  for (const auto& [token, pin] : state.pins) pins = std::max(pins, pin.timeout);
  return pins + store.change_lag() + store.absence_lag() + state.claim->keep.grace +
         std::chrono::seconds(30);
}

void append_to(std::vector<std::string>& all, const std::vector<std::string>& more) {
  all.insert(all.end(), more.begin(), more.end());
}

}  // namespace

void Reading::notice_replacement() {
  const auto loss = loss_in([&] { view_->with_log([](RunLog& log) { log.confirm_head(); }); });
  if (!loss) return;
  if (loss->code() == ErrorCode::kStorage) throw Error(*loss);
  view_ = view_->reopened();
}

void Reading::require_run() {
  notice_replacement();
  view_->refresh();
  if (view_->with_log([](RunLog& log) { return log.state().claim.has_value(); })) return;
  const RunStatus absent = StatusWatch().explain(*view_);
  throw Error(
      absent.state == RunStatus::State::kDamaged ? ErrorCode::kDamaged : ErrorCode::kNotFound,
      absent.explanation);
}

std::vector<CheckpointInfo> Reading::list(bool with_passed_over) {
  require_run();
  return view_->with_log([&](const RunLog& log) {
    const CheckpointRecord* best = log.state().best();
    std::vector<CheckpointInfo> all;
    for (const CheckpointRecord& record : log.state().checkpoints) {
      if (with_passed_over || record.passed_over.empty()) {
        all.push_back(info_of(*view_->store(), record, best));
      }
    }
    return all;
  });
}

Checkpoint Reading::open(const std::string& which) {
  require_run();
  for (int lost = 1;; ++lost) {
    CheckpointId id;
    bool none_yet = false;
    try {
      id = view_->with_log([&](const RunLog& log) {
        none_yet = log.state().checkpoints.empty();
        return log.state().select(which).published.id;
      });
      return open_checkpoint(view_, id, view_->pin(id));
    } catch (const Error& error) {
      // Both the failed pin and the failed read have brought the log up to date.
      const bool moves = to_lower(which) == "latest" || to_lower(which) == "best";
      if (error.code() == ErrorCode::kRetired && moves && lost < kMaxLostRaces) continue;
      if (error.code() != ErrorCode::kNotFound || !none_yet) throw;
    }
    throw make_error(ErrorCode::kNotFound, "the run at {} has no checkpoint yet: {}",
                     view_->store()->url(""), run_status(*view_).explanation);
  }
}

RunStatus Reading::status() {
  notice_replacement();
  view_->with_log([](RunLog& log) { log.look_past_end(); });
  RunStatus status = run_status(*view_);
  if (status.owner.empty()) return status;
  Store& store = *view_->store();
  if (std::optional<JobRecord> record = read_last_job_record(store, list_jobs(store))) {
    status.time = record->time;
    if (record->job.from_memory) {
      status.explanation +=
          fmt::format(" (this job went on from memory at step {})", record->job.first_step);
    }
    if (!record->failed_audit.empty()) {
      status.explanation += ". An audit of this run has failed: " + record->failed_audit;
    }
    if (!status.steps && record->steps > 0) status.steps = record->steps;
    if (status.metrics.empty()) status.metrics = std::move(record->metrics);
    if (status.last_error.empty()) status.last_error = std::move(record->last_error);
    const LatestSave latest =
        view_->with_log([](const RunLog& log) { return LatestSave::of(log.state()); });
    // What a dead job has not saved is lost already.
    const bool dead =
        status.state == RunStatus::State::kFailed || status.state == RunStatus::State::kOwnerSilent;
    status.costs = costs_of(dead ? ledger_after(*record, latest, latest.step) : record->ledger);
    status.regroup_count = record->regroup_count;
    status.regroups = std::move(record->regroups);
    status.slow = std::move(record->slow);
    status.past_stalls = std::move(record->stalls);
    std::erase_if(status.past_stalls, [&](const RunStatus::Stall& stall) {
      return status.stall && status.stall->since_unix_ms == stall.since_unix_ms;
    });
  }
  return status;
}

Verification Reading::verify(const std::string& which) {
  Verification result;
  const std::optional<Error> unreadable = loss_in([&] { require_run(); });
  if (unreadable && unreadable->code() != ErrorCode::kDamaged) throw Error(*unreadable);
  const std::vector<CheckpointRecord> records = view_->with_log([&](const RunLog& log) {
    return which.empty() || unreadable ? log.state().checkpoints
                                       : std::vector{log.state().select(which)};
  });
  const std::vector<std::int64_t> needed = view_->with_log([](RunLog& log) {
    log.look_past_end();
    return log.damage() ? std::vector<std::int64_t>() : log.needed_entries();
  });
  for (std::string& problem : verify_log(*view_->store(), view_->env(), needed)) {
    result.problems.push_back({"", std::move(problem)});
  }
  if (unreadable && result.problems.empty()) result.problems.push_back({"", unreadable->what()});
  for (const CheckpointRecord& record : records) verify_checkpoint(record, result);
  if (!which.empty() && !unreadable && result.checkpoints == 0) {
    throw make_error(ErrorCode::kRetired, "checkpoint {} was retired while it was being checked",
                     records.front().published.id.str());
  }
  return result;
}

void Reading::verify_checkpoint(const CheckpointRecord& record, Verification& result) {
  const CheckpointId& id = record.published.id;
  const Logger& say = view_->env().log;
  if (!record.passed_over.empty()) {
    say.info("also checking {}, which was passed over: {}", id.str(), record.passed_over);
  }
  std::vector<Verification::Problem> problems;
  bool retired = false;
  const auto check = [&](const std::function<void()>& action) {
    const std::optional<Error> loss = loss_in(action);
    if (!loss) return;
    const Error cause = view_->with_log([&](RunLog& log) {
      return explain_failed_read(*view_->store(), log, view_->env(), id, *loss);
    });
    retired = cause.code() == ErrorCode::kRetired;
    if (!retired && cause.code() != ErrorCode::kDamaged) throw Error(cause);
    problems.push_back({id.str(), cause.what()});
    if (record.passed_over.empty()) return;
    problems.back().message +=
        " (this checkpoint was passed over, and is kept only as evidence; `stepwell gc "
        "--passed-over` removes it)";
  };
  std::optional<CheckpointReader> reader;
  check([&] { reader.emplace(view_->store(), view_->env(), id, record.published.manifest_hash); });
  for (std::size_t file = 0; reader && !retired && file < reader->manifest().files.size(); ++file) {
    check([&] { reader->verify_file(file); });
  }
  if (retired) {
    say.info("step {} was retired while it was being checked", id.step);
    return;
  }
  ++result.checkpoints;
  result.bytes += record.published.bytes;
  result.problems.insert(result.problems.end(), problems.begin(), problems.end());
}

Collection Reading::collect(const CollectOptions& options) {
  require_run();
  const Env& env = view_->env();

  // A log of its own, so that a long wait keeps no other thread from releasing its pins.
  RunLog log(view_->store(), env);
  log.look_past_end();
  // An asker that was killed leaves its request. One that still waits makes it again.
  const std::string request = stack_request_key(
      view_->with_log([](const RunLog& read) { return read.state().claim->owner; }));
  if (!options.dry_run && view_->store()->size(request)) view_->store()->remove({request});
  Collector collector(view_->store(), log, env, "");
  Collection total;
  std::string said;
  std::optional<Instant> deadline;
  while (true) {
    const Collector::Round round = collector.collect(options);
    append_to(total.retired, round.done.retired);
    append_to(total.deleted, round.done.deleted);
    total.bytes_freed += round.done.bytes_freed;
    if (round.waiting_for.empty()) return total;

    // On a live run, new pins and retirements could keep this waiting for good.
    const Instant now = env.clock->now();
    if (!deadline) deadline = now + longest_wait(log.state(), *view_->store());
    if (now > *deadline) return total;
    if (std::exchange(said, round.waiting_for) != round.waiting_for) {
      env.log.info("waiting for {}", round.waiting_for);
    }
    env.clock->sleep(std::max<Duration>(view_->poll_interval(), std::chrono::milliseconds(100)));
  }
}

}  // namespace stepwell
