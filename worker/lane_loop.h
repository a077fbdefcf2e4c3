#pragma once

#include "transport/communicator.h"
#include "worker/auditor.h"

namespace stepwell {

// A rank's lanes and their sum, step after step, timed for the master's scheduling.
class LaneLoop {
 public:
  // A collective: all ranks make theirs together. `stream` is read at each use.
  LaneLoop(RankLink& link, Communicator& group, const GpuStream& stream);

  // From the next step on, if all ranks have the memory for it.
  void set_split(LaneSplit split) { next_split_ = std::move(split); }

  [[nodiscard]] bool in_step() const { return phase_ != Phase::kBetweenSteps; }
  [[nodiscard]] bool lanes_done() const { return phase_ == Phase::kLanesDone; }

  [[nodiscard]] std::optional<Lane> next_lane();
  void ready(std::size_t from);

  // With GradientOptions::in_place, as InPlaceSum's.
  [[nodiscard]] bool sends_early() const;
  [[nodiscard]] std::shared_ptr<void> memory() const { return sum_->in_place()->memory(); }
  void spread(std::span<const InPlaceSum::Piece> pieces);

  void abandon() noexcept { sum_->abandon(); }

  // The slices that this rank updates. Nothing if every rank updates everything.
  [[nodiscard]] std::optional<std::vector<Slice>> own_slices() const;

  // Once `lanes_done`. Sums now, and `reduce` then only returns the result.
  void sum_early();

  [[nodiscard]] const GradientSum& sum() const { return *sum_; }

  // Its result stays valid for as long as the sum lives. Nothing else may be called afterwards.
  [[nodiscard]] std::unique_ptr<GradientSum> release_sum() { return std::move(sum_); }

  // Once `lanes_done`.
  [[nodiscard]] std::span<const float> reduce();
  std::span<const float> reduce_and_update(std::span<float> weights, const Run::Update& update);

 private:
  enum class Phase { kBetweenSteps, kInLanes, kInAudit, kLanesDone };

  template <typename Collective>
  auto meet(std::string_view what, Collective collective);

  [[nodiscard]] std::unique_ptr<GradientSum> make_sum(const GpuStream& stream);

  void move_lanes();
  void end_step();

  RankLink& link_;
  Poll poll_;
  std::shared_ptr<Communicator> communicator_;
  std::unique_ptr<GradientSum> sum_;
  SlicedSum* sliced_ = nullptr;
  std::optional<std::span<const float>> early_sum_;
  std::optional<Auditor> auditor_;
  LaneSplit split_;
  LaneSplit next_split_;
  Phase phase_ = Phase::kBetweenSteps;
  Instant phase_began_;
  std::int64_t lanes_ = 0;
  Duration lane_time_{0};
};

}  // namespace stepwell
