#pragma once

#include "storage/run/log/run_state.h"
#include "worker/control/rank_link.h"
#include "worker/memory/calls.h"
#include "worker/memory/note.h"

namespace stepwell::memory {

// Whose state a snapshot is. Steps recur and copies keep a run's id, so neither is enough.
struct Lineage {
  std::string run_id;
  std::string owner;        // who took it, or the last job to go on from it
  std::int64_t claims = 0;  // before that job's
  std::string identity;     // a hash

  // `run` ends with this job's claim.
  [[nodiscard]] static Lineage of(const RunState& run);

  // Why that job may not go on from a snapshot of `step` with this lineage; empty if it may.
  [[nodiscard]] std::string objection(std::int64_t step, const RunState& run) const;
};
STEPWELL_WIRE_FIELDS(Lineage, it.run_id, it.owner, it.claims, it.identity)

// Takes the run's snapshots over from the generation before, and finds one to go on from.
class Inheritance {
 public:
  struct Found {
    CheckpointId id;
    std::string manifest_hash;
    std::shared_ptr<Store> store;
    std::optional<std::int64_t> published_step;  // of the run's latest checkpoint
  };

  // Null unless the options ask for snapshots, and `stepwell launch` is there to keep them.
  [[nodiscard]] static std::unique_ptr<Inheritance> open(RankLink& link);

  Inheritance(RankLink& link, const Invitation& launch)
      : link_(link), calls_(std::make_shared<Calls>(launch, link.env(), link.options().timeouts)) {}

  // On rank 0, right after its claim. `objection` is the caller's own reason to use no snapshot.
  void claimed(const std::string& url, const RunState& run, std::string objection);

  // All ranks call it together. Between them they verify every byte, since a restore that failed
  // halfway would leave a run with no checkpoint nothing to start from.
  [[nodiscard]] std::optional<Found> find();

  // In place of `find`, for ranks that have the state already.
  void skip();

  // On rank 0. The run has ended, or goes on without what was kept.
  void drop();

  [[nodiscard]] const std::shared_ptr<Calls>& calls() const { return calls_; }

  // Both after `find` or `skip`. The note is that of what was found.
  [[nodiscard]] std::int64_t session() const { return session_; }
  [[nodiscard]] const Note& note() const { return note_; }

  struct Offer;
  struct Finding;
  struct Turn;

 private:
  [[nodiscard]] Turn next_turn(const std::vector<Finding>& findings);
  [[nodiscard]] Offer seal();
  void give_up(const std::string& why);

  RankLink& link_;
  std::shared_ptr<Calls> calls_;
  std::int64_t session_ = 0;
  Note note_;

  // Rank 0's.
  std::string lineage_;
  std::string run_id_;
  std::optional<std::int64_t> published_step_;
  std::optional<Kept> kept_;
  std::map<std::int64_t, KeeperInfo> keepers_;
};

}  // namespace stepwell::memory
