#pragma once

#include <array>
#include <future>

#include "worker/memory/inheritance.h"
#include "worker/saving/capturer.h"

namespace stepwell::memory {

// A rank's part in snapshots into memory. All ranks make the same calls, on the training thread.
class Snapshotter {
 public:
  using Prepare = std::function<CheckpointExtras()>;

  // Whether a snapshot falls between two steps. `decided`: the master has made a decision for the
  // second.
  [[nodiscard]] static bool is_due(const CheckpointOptions& options, std::int64_t before,
                                   std::int64_t step, bool decided);

  // Throws kInvalid if snapshots do not fit. `roster` is needed on rank 0 only.
  Snapshotter(RankLink& link, const TrackedState& state, Layout& layout, const Roster& roster,
              const Inheritance& inheritance);

  // State such as an optimizer's appears with the first step, and must fit too. `prepare` brings
  // the tracked state up to date.
  void check_fit(const Prepare& prepare);

  // Waits for the snapshot before, calls `prepare`, and takes one that lands in the background.
  void take(CheckpointId id, const Prepare& prepare, const Note& note);

  // As Capturer's.
  void guard() { capturer_.guard(); }
  void let_go() const noexcept { capturer_.let_go(); }

  // Waits for the snapshot in flight. After a failure it warns, or throws if no later one can help.
  void settle();

  struct Outcome;

 private:
  struct Buffer;
  struct Flight;

  void place();
  [[nodiscard]] bool follow_changes();
  [[nodiscard]] std::shared_ptr<Buffer> buffer_for(BufferName name, std::uint64_t size);
  void judge(const std::vector<Outcome>& outcomes);

  RankLink& link_;
  const TrackedState& state_;
  Layout& layout_;
  const Roster& roster_;
  std::shared_ptr<Calls> calls_;
  const Inheritance& inheritance_;
  std::array<std::shared_ptr<Buffer>, 2> buffers_;
  Capturer capturer_;
  std::vector<KeeperInfo> keepers_;  // this host's first
  std::uint64_t checked_bytes_ = 0;  // on rank 0: all shares, when they were last found to fit

  int free_slot_ = 0;
  std::int64_t taken_ = 0;
  int failures_ = 0;  // in a row
  std::shared_ptr<Flight> flight_;
  TaskThread thread_;
};

}  // namespace stepwell::memory
