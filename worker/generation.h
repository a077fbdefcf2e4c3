#pragma once

#include "worker/lane_loop.h"
#include "worker/saving/saver.h"
#include "worker/startup/load_state.h"

namespace stepwell {

// The part of a Run that lasts as long as the process, whichever ranks it trains with.
struct LastingState {
  explicit LastingState(RunOptions run_options)
      : options(std::move(run_options)), signals(all_stop_signals(options)) {}

  [[nodiscard]] bool complete() const { return options.steps > 0 && step >= options.steps; }

  const RunOptions options;
  const StopSignals signals;
  TrackedState tensors;
  CheckpointExtras extras;
  std::function<void()> before_save;
  BeforeRestore before_restore;
  std::int64_t step = 0;
};

// One set of ranks, with its links, claim, save plan and sums. Once it is destroyed, another can be
// built on the same LastingState. After any throw it can only `fail`.
class Generation {
 public:
  // Connects the ranks. `lasting` must outlive this object.
  Generation(Group group, LastingState& lasting);

  void start();

  // Moves to `step`, and does what the ranks have agreed for it. `save` asks for a save regardless.
  void arrive(std::int64_t step, bool save);
  void end_batch();
  void save();
  std::optional<Problem> wait_for_save();
  void guard();
  Outcome finish(bool with_save);
  Error fail(const Error& error, bool blame_this_rank);

  [[nodiscard]] RankLink& link() { return link_; }

  // Null before `start`; `lanes` also in a job without them, and `recorder` on all but rank 0.
  [[nodiscard]] LaneLoop* lanes() { return lanes_ ? &*lanes_ : nullptr; }
  [[nodiscard]] Recorder* recorder() { return recorder_.get(); }

 private:
  template <typename Work>
  void pause_for_save(Work work);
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
  std::shared_ptr<Recorder> recorder_;
  Instant step_began_;
  Instant batch_began_;
  bool has_stepped_ = false;
};

}  // namespace stepwell
