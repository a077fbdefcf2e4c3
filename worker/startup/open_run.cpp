#include "worker/startup/open_run.h"

#include "base/text.h"
#include "coordinator/wire_types.h"
#include "storage/run/ownership/claim.h"
#include "worker/startup/compare_ranks.h"
#include "worker/startup/load_state.h"
#include "worker/startup/starting_point.h"
#include "worker/startup/typed_round.h"

namespace stepwell {

struct Claimed {
  std::string run_id;
  std::string owner;
  std::string url;
};
STEPWELL_WIRE_FIELDS(Claimed, it.run_id, it.owner, it.url)
STEPWELL_WIRE_FIELDS(StartingPoint::Candidate, it.id, it.manifest_hash, it.other_run)

namespace {

using Candidate = StartingPoint::Candidate;

constexpr Duration kBlameWait = std::chrono::seconds(2);

class Opening {
 public:
  Opening(RankLink& link, std::shared_ptr<Store> store, const Roster& roster,
          const TrackedState& state, bool subsets, const BeforeRestore& before_restore,
          const Succession& succession, memory::Inheritance* inheritance)
      : link_(link),
        options_(link.options()),
        env_(link.env()),
        roster_(roster),
        state_(state),
        subsets_(subsets),
        before_restore_(before_restore),
        succession_(succession),
        inheritance_(inheritance) {
    opened_.destination.store = std::move(store);
  }

  OpenedRun open(std::vector<std::string> side_files) {
    const std::string url_here = opened_.destination.store->url("");
    const Claimed claimed = typed_round(
        link_, "claiming the run", restart_of(url_here), [&](const std::vector<Restart>& all) {
          return claim(std::move(side_files), std::ranges::max(all));
        });
    note_run_for_restarts(url_here);
    SaveDestination& destination = opened_.destination;
    destination.run_id = claimed.run_id;
    opened_.start.owner = claimed.owner;
    own_ = {destination.store, link_.rank() == 0 ? "" : why_not_visible(), claimed.url};
    own_access_ = reach_store(link_, roster_, own_);
    destination.store = own_access_.store;
    opened_.start.first_writer = typed_round(link_, "choosing the writers", true,
                                             [&](const auto& /*all*/) { return choose_writers(); });
    succession_.step ? go_on_from(*succession_.step) : restore();
    return std::move(opened_);
  }

 private:
  Claimed claim(std::vector<std::string> side_files, Restart restart) {
    const std::shared_ptr<Store>& store = opened_.destination.store;
    const RunState& before = log_.emplace(store, env_).refresh();
    if (!succession_.step) {
      starting_point_.emplace(options_, store, env_, before, repeats_last_job(before, restart));
    }
    ClaimRequest request{{.process = this_process(),
                          .ranks = link_.size(),
                          .owner_timeout = options_.timeouts.owner,
                          .identity = run_identity(options_),
                          .keep = options_.keep,
                          .side_files = std::move(side_files)},
                         options_.takeover,
                         options_.allow_change};
    request.claim.owner = succession_.owner;
    request.succeeds = succession_.succeeds;
    if (before.run_id.empty() && options_.may_be_new_after_restart) {
      request.claim.process.slurm_restarts = 0;
    } else if (before.run_id.empty() && restart == Restart::kRestartedAfterRun) {
      throw make_error(ErrorCode::kNotFound,
                       "this job had a run before its restart, but {} finds no run at {}. "
                       "If that is a node-local disk, start on the host that has the run, or "
                       "copy it here",
                       roster_.name(0), store->url(""));
    }
    const bool is_new = before.run_id.empty();
    const bool is_copy = before.is_copy();
    Recorder::Past past = Recorder::Past::of(*store, env_, before);
    const entry::Claim claim = claim_run(*store, *log_, env_, request);
    if (is_new && in_kubernetes() && is_container_storage(store->url(""))) {
      env_.log.warn(
          "{} is on the container's own disk, so a restarted pod will begin again from nothing; "
          "use a volume or a bucket",
          store->url(""));
    }
    opened_.destination.recorder = std::make_shared<Recorder>(
        store, env_, std::move(past), log_->state(), options_.steps, options_.timeouts.rank);
    link_.master().own_run(store, claim, opened_.destination.recorder);
    if (starting_point_) starting_point_->plan(log_->state());
    if (inheritance_ != nullptr) {
      const bool rolls_back = starting_point_ && starting_point_->starts_anew(log_->state());
      inheritance_->claimed(store->url(""), log_->state(),
                            is_copy      ? "the run there is a copy now"
                            : rolls_back ? "the job was asked to start elsewhere"
                                         : "");
    }
    return {log_->state().run_id, claim.owner, store->url("")};
  }

  // Whether this job is the last one started again, and not a new wish of a person's. Where no
  // launcher says so, it is if it asks for the same and the last one did not end as it was meant
  // to.
  [[nodiscard]] bool repeats_last_job(const RunState& run, Restart restart) const {
    if (restart != Restart::kNone) return true;
    if (!run.claim || run.from_dropped || run.claim->identity != run_identity(options_))
      return false;
    if (!run.finish) return true;
    const bool completed = run.finish->outcome == entry::Finish::Outcome::kCompleted;
    return in_kubernetes() && (!completed || options_.may_be_new_after_restart);
  }

  // Empty if this rank sees the storage that rank 0 has claimed.
  [[nodiscard]] std::string why_not_visible() const {
    try {
      return sees_heartbeat(*opened_.destination.store, env_, opened_.start.owner)
                 ? ""
                 : "not a shared disk";
    } catch (const Error& error) {
      return error.what();
    }
  }

  int choose_writers() {
    TrainingSetup& setup = opened_.setup;
    setup.writers = own_access_.reaching;
    if (!own_access_.cut_off.empty()) {
      env_.log.info("{}, so shards go through {}", own_access_.cut_off, own_access_.relays);
    }
    setup.writer_turn = log_->state().published_count;
    return Election(setup.writers, setup.writer_turn).favourite();
  }

  // No `resume` is logged, so the checkpoints so far stay in line.
  void go_on_from(std::int64_t step) {
    if (inheritance_ != nullptr) inheritance_->skip();
    opened_.start.step = step;
    opened_.start.resumed_step = typed_round(link_, "regrouping", true, [&](const auto& /*all*/) {
      opened_.destination.recorder->go_on_after_regroup(log_->state(), step, succession_.change,
                                                        succession_.lost_hosts);
      const CheckpointRecord* latest = log_->state().latest();
      return latest != nullptr ? std::optional(latest->published.id.step) : std::nullopt;
    });
  }

  // It logs no `resume` either.
  bool restore_from_memory() {
    const std::optional<memory::Inheritance::Found> found = inheritance_->find();
    if (!found) return false;
    const std::int64_t step = found->id.step;
    Recorder* const recorder = opened_.destination.recorder.get();
    if (recorder != nullptr) recorder->begin_restoring();
    const std::string damage = load({found->id, found->manifest_hash}, {found->store});
    inheritance_->calls()->hang_up();
    // The state is half overwritten, so only another start can turn to storage.
    if (!damage.empty()) throw Error(ErrorCode::kFailed, damage);
    opened_.start.step = step;
    opened_.start.resumed_step = found->published_step;
    typed_round(link_, "restoring", true, [&](const auto& /*all*/) {
      recorder->go_on_from_memory(inheritance_->note().points_up_to(step));
      recorder->begin_training(log_->state(), found->id);
      env_.log.info("resumed from step {} (from memory)", step);
      return true;
    });
    return true;
  }

  // Each round carries the ranks' damage reports on one candidate, and names the next, if any.
  void restore() {
    if (inheritance_ != nullptr && restore_from_memory()) return;
    std::optional<Candidate> tried;
    std::string damage;
    while (const auto next = typed_round(link_, "restoring", damage, [&](const auto& reports) {
             return next_candidate(tried.has_value(), reports);
           })) {
      if (link_.rank() == 0) opened_.destination.recorder->begin_restoring();
      tried = next;
      damage = load(*next, reach(*next));
    }
    const auto resumed =
        tried && tried->other_run.empty() ? std::optional(tried->id) : std::nullopt;
    if (resumed) opened_.start.resumed_step = resumed->step;
    if (link_.rank() == 0) opened_.destination.recorder->begin_training(log_->state(), resumed);
  }

  std::optional<Candidate> next_candidate(bool one_was_tried,
                                          const std::vector<std::string>& damage) {
    if (one_was_tried) {
      const auto found = std::find_if(damage.begin(), damage.end(),
                                      [](const std::string& text) { return !text.empty(); });
      if (found == damage.end()) {
        starting_point_->accept(*log_, opened_.start.owner);
        return std::nullopt;
      }
      starting_point_->reject(*log_, opened_.start.owner, *found);
    }
    if (const Candidate* candidate = starting_point_->candidate()) return *candidate;
    env_.log.info("starting from step 0 in {}", opened_.destination.store->url(""));
    return std::nullopt;
  }

  // Returns the damage that it found. Any other failure ends the job, since a checkpoint that
  // could not be read may be perfectly good.
  std::string load(const Candidate& candidate, StoreAccess access) {
    const bool own = candidate.other_run.empty();
    SharedRestore restore(link_, std::move(access));
    JointFit joint_fit(link_);
    std::string damage;
    try {
      CheckpointReader reader(restore.store(), env_, candidate.id, candidate.manifest_hash,
                              CheckpointReader::ForRank{link_.rank(), link_.size()});
      const auto skipped = load_state(reader, restore, state_,
                                      {link_.rank(), link_.size(), !own, options_.allow_change,
                                       before_restore_, subsets_ ? &joint_fit : nullptr});
      if (link_.rank() == 0 && !skipped.empty()) {
        env_.log.warn("not restored, as the change is allowed: {}", join(skipped, "; "));
      }
      if (own) opened_.metadata = reader.manifest().metadata;
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kMismatch) throw JobError(error);
      // A relay ends with its rank, and then the master knows better whom to name.
      if (error.code() == ErrorCode::kStorage && !restore.store()->is_local() && link_.size() > 1) {
        link_.mailbox().await_end(std::min<Duration>(options_.timeouts.rank / 2, kBlameWait));
      }
      if (error.code() != ErrorCode::kDamaged) throw;
      damage = error.what();
    }
    if (subsets_) joint_fit.withdraw();
    restore.withdraw();
    return damage;
  }

  StoreAccess reach(const Candidate& candidate) {
    const bool own = candidate.other_run.empty();
    const bool bucket = !(own ? own_.url : candidate.other_run).starts_with('/');
    if (own && !bucket) return own_access_;
    StoreAccess access = reach_store(link_, roster_, own ? own_ : view_of_other_run(candidate),
                                     bucket, SharedRestore::bytes_to_keep(link_.size()));
    if (!own && !access.cut_off.empty()) {
      env_.log.info("{}, so it is read through {}", access.cut_off, access.relays);
    }
    return access;
  }

  StoreView view_of_other_run(const Candidate& candidate) {
    StoreView view{.url = candidate.other_run};
    try {
      view.store = link_.rank() == 0 ? starting_point_->other_store() : open_store(view.url, env_);
      if (link_.rank() > 0 && !view.store->size(candidate.id.folder() + "/manifest.json")) {
        view.blindness = "not a shared disk";
      }
    } catch (const Error& error) {
      view.blindness = error.what();
    }
    return view;
  }

  RankLink& link_;
  const RunOptions& options_;
  const Env& env_;
  const Roster& roster_;
  const TrackedState& state_;
  const bool subsets_;
  const BeforeRestore& before_restore_;
  const Succession& succession_;
  memory::Inheritance* const inheritance_;
  OpenedRun opened_;
  StoreView own_;
  StoreAccess own_access_;

  // Rank 0's.
  std::optional<RunLog> log_;
  std::optional<StartingPoint> starting_point_;
};

}  // namespace

OpenedRun open_run(RankLink& link, std::shared_ptr<Store> store, const Roster& roster,
                   const TrackedState& state, bool subsets, std::vector<std::string> side_files,
                   const BeforeRestore& before_restore, const Succession& succession,
                   memory::Inheritance* inheritance) {
  return Opening(link, std::move(store), roster, state, subsets, before_restore, succession,
                 inheritance)
      .open(std::move(side_files));
}

}  // namespace stepwell
