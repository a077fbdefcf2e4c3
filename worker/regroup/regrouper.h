#pragma once

#include "coordinator/member.h"
#include "transport/elastic_group.h"
#include "worker/generation.h"
#include "worker/regroup/launch_link.h"

namespace stepwell {

// Settles whether a run is elastic, and returns its options accordingly. Throws kInvalid if it asks
// to be and cannot, and does not return if `stepwell launch` has to start the job anew for that.
[[nodiscard]] RunOptions with_elastic_settled(RunOptions options, const Group& group);

// Takes a member of an elastic job from one generation to the next. Its calls stand in for
// Generation's, and return as if no rank had been lost. After any throw it can only `fail`.
class Regrouper {
 public:
  // It makes and destroys `generation`. All three must outlive this object.
  Regrouper(ElasticGroup& group, LastingState& lasting, std::optional<Generation>& generation);
  ~Regrouper();
  Regrouper(const Regrouper&) = delete;
  Regrouper& operator=(const Regrouper&) = delete;

  void start();

  // The last call of a step makes the sum, since only here can a lane be handed out again.
  [[nodiscard]] std::optional<Lane> next_lane();
  void ready(std::size_t from);

  void arrive(std::int64_t step, bool save);
  void save();
  std::optional<Problem> wait_for_save();
  void guard();
  Outcome finish(bool with_save);
  Error fail(const Error& error, bool blame_this_rank);

  [[nodiscard]] const std::optional<Error>& failure() const { return failure_; }

  // Where rank 0 notes what it has set since the other ranks last heard.
  [[nodiscard]] CheckpointExtras& news() { return news_; }

 private:
  enum class Point { kStepEnd, kLanes, kElsewhere };
  enum class Turn { kRegrouped, kBehind, kDismissed };

  template <typename Work>
  bool attempt(Work work);
  void end_generation();
  [[nodiscard]] LaneLoop* lanes() { return generation_ ? generation_->lanes() : nullptr; }
  [[nodiscard]] bool in_step() { return lanes() != nullptr && lanes()->in_step(); }
  void lose_save(std::int64_t step);
  Turn regroup(Point point);
  void regroup_at_step_end();
  void enter(const to_member::Plan& plan);
  void announce(const std::string& change);
  bool settle_join(std::uint8_t flags);
  void admit_newcomers(std::uint8_t flags);
  void put_join_off();
  void leave(const to_member::Dismissal& dismissal);
  void agree_on_sum();
  [[nodiscard]] std::optional<Problem> lost_save();

  ElasticGroup& group_;
  LastingState& lasting_;
  std::optional<Generation>& generation_;
  std::optional<LaunchLink> launch_;
  Member member_;
  std::shared_ptr<Links> links_;
  std::unique_ptr<GradientSum> spent_sum_;  // the caller may still read its result
  CheckpointExtras news_;

  bool training_ = false;            // in a generation that has not ended
  std::optional<Problem> problem_;   // that ended it
  bool planned_ = false;             // it has had a Plan
  bool regroup_due_ = false;         // at this step's end, on all ranks
  bool may_save_now_ = false;        // all ranks regrouped at a step's end, and had the state
  bool join_put_off_ = false;        // by the generation before
  int joins_put_off_ = 0;            // in a row
  std::optional<std::string> join_;  // the change, while newcomers wait for the next lanes
  std::optional<std::int64_t> saves_put_off_at_;
  std::optional<std::int64_t> lost_save_;
  std::optional<Outcome> outcome_;  // once it has been dismissed
  std::optional<Error> failure_;
};

}  // namespace stepwell
