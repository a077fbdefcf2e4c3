#include "storage/run/ownership/claim.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/log/codec.h"
#include "storage/run/log/log_files.h"
#include "storage/run/ownership/counter_watch.h"
#include "storage/run/ownership/heartbeat.h"

namespace stepwell {
namespace {

constexpr int kFewestMissedBeats = 3;

std::string owner_token(const RunState& state) { return state.claim ? state.claim->owner : ""; }

Error owned_by(const Store& store, const entry::Claim& owner) {
  return make_error(ErrorCode::kNotOwner,
                    "the run at {} belongs to another job: {}; give this job another location, or "
                    "replace that one with --takeover",
                    store.url(""), describe(owner.process));
}

bool is_known_gone(const RunState& state, const ClaimRequest& request) {
  if (state.finish) return true;
  const entry::Process& theirs = state.claim->process;
  const entry::Process& ours = request.claim.process;
  if (!ours.slurm_job.empty() && theirs.slurm_job == ours.slurm_job &&
      theirs.slurm_cluster == ours.slurm_cluster && theirs.slurm_restarts < ours.slurm_restarts) {
    return true;
  }
  return is_neighbour(theirs, ours) &&
         (request.has_ended ? request.has_ended(theirs) : process_has_ended(theirs));
}

std::vector<std::string> differences(const Settings& before, const Settings& now) {
  const auto shown = [](const Settings& settings, const std::string& key) {
    const auto found = settings.find(key);
    return found == settings.end() ? std::string("not set") : found->second;
  };
  Settings keys = before;
  keys.insert(now.begin(), now.end());
  std::vector<std::string> lines;
  for (const auto& [key, value] : keys) {
    if (before.contains(key) && now.contains(key) && now.at(key) == value) continue;
    lines.push_back(fmt::format("{} is {} in the run, but {} in this job", key, shown(before, key),
                                shown(now, key)));
  }
  return lines;
}

std::vector<std::string> identity_changes(const RunState& state, const entry::Claim& claim) {
  if (!state.claim || state.published_count == 0) return {};
  // Salvage leaves the identity empty when it is lost.
  if (state.is_copy() && state.claim->identity.empty()) return {};
  return differences(state.claim->identity, claim.identity);
}

void require_run_after_requeue(Store& store, RunLog& log, const Env& env,
                               const entry::Process& process) {
  if (process.slurm_restarts == 0) return;
  if (outwait_absence(store, env, [&] { return log.refresh().claim.has_value(); })) return;
  throw make_error(
      ErrorCode::kNotFound,
      "this Slurm job was requeued (SLURM_RESTART_COUNT is {}), but there is no run at "
      "{} to resume; check that every node sees the same storage there, or submit the "
      "job anew to start from scratch",
      process.slurm_restarts, store.url(""));
}

// A job must be able to start on a full disk, since its collection may be what frees it.
void with_reserve(Store& store, const std::function<void()>& write) {
  try {
    write();
    return;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNoSpace) throw;
  }
  release_reserve(store);
  write();
}

void write_first_heartbeat(Store& store, const Env& env, const entry::Claim& claim) {
  Heartbeat first;
  first.unix_ms = env.clock->unix_ms();
  with_reserve(store, [&] { write_heartbeat(store, claim.owner, first); });
}

entry::Claim succeed(Store& store, RunLog& log, const Env& env, entry::Claim claim,
                     const std::vector<std::string>& earlier) {
  // This host may remember that the last generation's claim was not there yet.
  (void)outwait_absence(store, env, [&] {
    const RunState& state = log.look_past_end();
    return state.claim && std::ranges::count(earlier, state.claim->owner) > 0;
  });
  log.append([&](const RunState& state) {
    if (!state.claim) {
      throw make_error(ErrorCode::kFailed,
                       "the new rank 0, {}, finds no run at {}; an elastic job needs storage that "
                       "all of its hosts share",
                       describe(claim.process), store.url(""));
    }
    if (std::ranges::find(earlier, state.claim->owner) == earlier.end()) {
      throw owned_by(store, *state.claim);
    }
    return claim;
  });
  write_first_heartbeat(store, env, claim);
  return claim;
}

}  // namespace

void require_no_orphans(Store& store, RunLog& log, const Env& env) {
  constexpr std::size_t kListed = 100;
  for (const ListItem& item : store.list("steps", {false, "", kListed})) {
    if (!item.is_folder || !CheckpointId::parse(item.name)) continue;
    // Another job may have begun the run since the log was read.
    const auto has_log = [&] { return log.look_past_end().claim || log.damage(); };
    if (outwait_absence(store, env, has_log)) return;
    if (store.list("steps", {true, "", 1}).empty()) {
      throw make_error(ErrorCode::kDamaged,
                       "{} was a run, but only its empty folders are left, as after a purge; "
                       "restore it from a backup, or remove them to begin again",
                       store.url(""));
    }
    throw damaged_log(store, fmt::format("{} holds checkpoints such as steps/{}, but its log is "
                                         "missing",
                                         store.url(""), item.name));
  }
}

void outwait_owner(Store& store, RunLog& log, const Env& env, const ClaimRequest& request,
                   const std::string& watched) {
  using namespace std::chrono_literals;
  CounterWatch watch;
  for (bool first = true;; first = false) {
    const RunState& state = log.refresh();
    if (owner_token(state) != watched) throw owned_by(store, *state.claim);
    if (is_known_gone(state, request)) return;

    const entry::Claim& owner = *state.claim;
    const Duration patience =
        std::max(request.claim.owner_timeout, kFewestMissedBeats * owner.beat_interval) +
        store.change_lag();
    const Instant began = env.clock->now();
    const std::optional<Heartbeat> beat = read_heartbeat(store, watched);
    watch.observe(beat ? std::optional(beat->counter) : std::nullopt, began, env.clock->now());
    if (watch.has_moved()) throw owned_by(store, owner);
    if (watch.stood_still(patience, store.absence_lag())) {
      env.log.warn("replacing the run's owner, {}: its heartbeat has stood still for {}",
                   describe(owner.process), format_duration(patience));
      return;
    }
    if (first) {
      env.log.info(
          "the run was claimed by {}; watching its heartbeat for up to {} to see whether "
          "it is alive",
          describe(owner.process), format_duration(patience));
    }
    env.clock->sleep(std::clamp<Duration>(owner.beat_interval, 10ms, 1s));
  }
}

entry::Claim claim_run(Store& store, RunLog& log, const Env& env, const ClaimRequest& request) {
  entry::Claim wanted = request.claim;
  if (wanted.owner.empty()) wanted.owner = env.random_hex(kOwnerTokenDigits);
  wanted.beat_interval = beat_interval(store, wanted.owner_timeout);
  auto claim = std::get<entry::Claim>(as_logged(wanted));

  if (!request.succeeds.empty())
    return succeed(store, log, env, std::move(claim), request.succeeds);

  log.look_past_end();
  const bool identity_is_lost = log.accept_rebuilt_state() && log.state().claim->identity.empty();
  log.require_writable();
  if (!log.state().claim) require_run_after_requeue(store, log, env, claim.process);
  const std::string watched = owner_token(log.state());
  if (watched.empty()) require_no_orphans(store, log, env);
  with_reserve(store, [&] { probe_store(store, env); });
  if (!watched.empty() && !request.takeover) outwait_owner(store, log, env, request, watched);

  std::vector<std::string> changes;
  std::string displaced;
  log.append([&](const RunState& state) {
    if (!request.takeover && owner_token(state) != watched) throw owned_by(store, *state.claim);
    if (!identity_is_lost) changes = identity_changes(state, claim);
    if (!changes.empty() && !request.allow_change) {
      throw make_error(ErrorCode::kMismatch,
                       "this job differs from what the run at {} has trained so far: {}; give it "
                       "another location, or go on with --allow-change if the change is meant",
                       store.url(""), join(changes, "; "));
    }
    const bool displaces = request.takeover && state.claim && !state.finish;
    displaced = displaces ? describe(state.claim->process) : "";
    return claim;
  });
  if (!displaced.empty()) env.log.warn("took the run over from {}", displaced);
  if (!changes.empty()) env.log.warn("going on with a change: {}", join(changes, "; "));

  write_first_heartbeat(store, env, claim);
  keep_reserve(store);
  return claim;
}

}  // namespace stepwell
