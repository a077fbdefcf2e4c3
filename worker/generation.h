#pragma once

#include "worker/lane_loop.h"
#include "worker/memory/snapshotter.h"
#include "worker/saving/saver.h"
#include "worker/startup/open_run.h"

namespace stepwell {

// The part of a Run that lasts as long as the process, whichever ranks it trains with.
struct LastingState : RankContext {
  using RankContext::RankContext;

  [[nodiscard]] bool complete() const { return options.steps > 0 && step >= options.steps; }

  [[nodiscard]] bool stopping() { return stop_agreed || mailbox.with(&Rank::stopping); }

  TrackedState tensors;
  CheckpointExtras extras;
  std::function<void()> before_save;
  BeforeRestore before_restore;
  std::int64_t step = 0;
  bool stop_agreed = false;     // by an earlier generation
  std::int64_t saved_step = 0;  // of the newest save that was begun
  Instant save_began = std::chrono::steady_clock::now();
};

// One set of ranks, with its links, claim, save plan and sums. Once it is destroyed, another can be
// built on the same LastingState. After any throw it can only `fail`.
class Generation {
 public:
  // Connects the ranks. `lasting` must outlive this object.
  Generation(Group group, LastingState& lasting);

  // With a step in `succession`, `hand_over` gives the state to the ranks that lack it.
  void start(const Succession& succession = {}, const std::function<void()>& hand_over = {});

  [[nodiscard]] std::optional<Lane> next_lane() { return lanes_->next_lane(); }
  void ready(std::size_t from) { lanes_->ready(from); }

  // Moves to `step`, and does what the ranks have agreed for it. `save` asks for a save regardless.
  void arrive(std::int64_t step, bool save);
  void end_batch();
  void save();
  std::optional<Problem> wait_for_save();
  void guard();
  Outcome finish(bool with_save);
  void disband();  // between steps, for another generation to follow
  Error fail(const Error& error, bool blame_this_rank);

  [[nodiscard]] RankLink& link() { return link_; }

  // Null before `start`; `lanes` also in a job without them, and `recorder` on all but rank 0.
  [[nodiscard]] LaneLoop* lanes() { return lanes_ ? &*lanes_ : nullptr; }
  [[nodiscard]] Recorder* recorder() { return recorder_.get(); }

 private:
  template <typename Work>
  void pause_for_save(Work work, bool for_memory = false);
  void plan_saves();
  void plan_saves_late(const std::function<CheckpointExtras()>& prepare);
  void snapshot_into_memory(bool due);
  void watch_this_thread();
  void save_for_the_last_time();
  void meet_at_the_end();

  Group group_;
  LastingState& lasting_;
  RankLink link_;
  Roster roster_;  // on rank 0
  std::optional<LaneLoop> lanes_;
  std::optional<Layout> layout_;
  std::optional<Saver> saver_;
  std::unique_ptr<memory::Inheritance> inheritance_;  // with `in_memory`
  std::optional<memory::Snapshotter> snapshots_;      // likewise, once there is a saver
  std::string owner_;
  bool owes_save_ = false;
  bool has_arrived_ = false;
  SaveDestination destination_;  // until there is a saver
  std::shared_ptr<Recorder> recorder_;
  Instant step_began_;
  Instant batch_began_;
  bool has_stepped_ = false;
};

}  // namespace stepwell
