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

constexpr int kOwnRun = 0;
constexpr int kOtherRun = 1;

class Opening {
 public:
  Opening(RankLink& link, Communicator& group, std::shared_ptr<Store> store, const Roster& roster,
          const TrackedState& state, bool subsets, const BeforeRestore& before_restore)
      : link_(link),
        group_(group),
        options_(link.options()),
        env_(link.env()),
        roster_(roster),
        state_(state),
        subsets_(subsets),
        before_restore_(before_restore) {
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
    url_ = claimed.url;

    const std::string blindness = link_.rank() == 0 ? "" : why_not_visible();
    if (!blindness.empty()) destination.store = link_.relayed_store(kOwnRun, claimed.url);
    opened_.start.first_writer =
        typed_round(link_, "looking for the run's storage", blindness,
                    [&](const std::vector<std::string>& all) { return choose_writers(all); });
    restore();
    return std::move(opened_);
  }

 private:
  Claimed claim(std::vector<std::string> side_files, Restart restart) {
    const std::shared_ptr<Store>& store = opened_.destination.store;
    const RunState& before = log_.emplace(store, env_).refresh();
    starting_point_.emplace(options_, store, env_, before, repeats_last_job(before, restart));
    ClaimRequest request{{.process = this_process(),
                          .ranks = link_.size(),
                          .owner_timeout = options_.timeouts.owner,
                          .identity = run_identity(options_),
                          .keep = options_.keep,
                          .side_files = std::move(side_files)},
                         options_.takeover,
                         options_.allow_change};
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
    link_.master().offer_store(kOwnRun, store);
    starting_point_->plan(log_->state());
    if (const auto& other = starting_point_->other_store()) {
      link_.master().offer_store(kOtherRun, other);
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

  int choose_writers(const std::vector<std::string>& blindness) {
    TrainingSetup& setup = opened_.setup;
    std::vector<int> blind;
    for (std::size_t rank = 0; rank < blindness.size(); ++rank) {
      (blindness[rank].empty() ? setup.writers : blind).push_back(static_cast<int>(rank));
    }
    if (!blind.empty()) {
      env_.log.info("{} cannot see {} ({}), so shards go through {}", roster_.name(blind),
                    opened_.destination.store->url(""),
                    blindness[static_cast<std::size_t>(blind.front())], roster_.name(0));
    }
    setup.writer_turn = log_->state().published_count;
    return Election(setup.writers, setup.writer_turn).favourite();
  }

  // Each round carries the ranks' damage reports on one candidate, and names the next, if any.
  void restore() {
    std::optional<Candidate> tried;
    std::string damage;
    while (const auto next = typed_round(link_, "restoring", damage, [&](const auto& reports) {
             return next_candidate(tried.has_value(), reports);
           })) {
      if (link_.rank() == 0) opened_.destination.recorder->begin_restoring();
      tried = next;
      damage = load(*next);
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
  std::string load(const Candidate& candidate) {
    const bool own = candidate.other_run.empty();
    const std::string& url = own ? url_ : candidate.other_run;
    SharedRestore restore(link_, group_, own ? opened_.destination.store : other_store(candidate),
                          !url.starts_with('/'));
    JointFit joint_fit(link_);
    std::string damage;
    try {
      CheckpointReader reader(restore.store(), env_, candidate.id, candidate.manifest_hash);
      const auto skipped = load_state(reader, restore, state_,
                                      {link_.rank(), link_.size(), !own, options_.allow_change,
                                       before_restore_, subsets_ ? &joint_fit : nullptr});
      if (link_.rank() == 0 && !skipped.empty()) {
        env_.log.warn("not restored, as the change is allowed: {}", join(skipped, "; "));
      }
      if (own) opened_.metadata = reader.manifest().metadata;
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kMismatch) throw JobError(error);
      if (error.code() != ErrorCode::kDamaged) throw;
      damage = error.what();
    }
    if (subsets_) joint_fit.withdraw();
    restore.withdraw();
    return damage;
  }

  std::shared_ptr<Store> other_store(const Candidate& candidate) {
    if (link_.rank() == 0) return starting_point_->other_store();
    std::string blindness = "not a shared disk";
    try {
      auto store = open_store(candidate.other_run, env_);
      if (store->size(candidate.id.folder() + "/manifest.json")) return store;
    } catch (const Error& error) {
      blindness = error.what();
    }
    env_.log.info("rank {} cannot see {} ({}), and reads it through rank 0", link_.rank(),
                  candidate.other_run, blindness);
    return link_.relayed_store(kOtherRun, candidate.other_run);
  }

  RankLink& link_;
  Communicator& group_;
  const RunOptions& options_;
  const Env& env_;
  const Roster& roster_;
  const TrackedState& state_;
  const bool subsets_;
  const BeforeRestore& before_restore_;
  OpenedRun opened_;
  std::string url_;  // as rank 0 knows the run

  // Rank 0's.
  std::optional<RunLog> log_;
  std::optional<StartingPoint> starting_point_;
};

}  // namespace

OpenedRun open_run(RankLink& link, Communicator& group, std::shared_ptr<Store> store,
                   const Roster& roster, const TrackedState& state, bool subsets,
                   std::vector<std::string> side_files, const BeforeRestore& before_restore) {
  return Opening(link, group, std::move(store), roster, state, subsets, before_restore)
      .open(std::move(side_files));
}

}  // namespace stepwell
