#include "worker/lane_loop.h"

#include <algorithm>

#include "transport/gpu/gpu_sums.h"
#include "worker/control/collective.h"
#include "worker/startup/typed_round.h"

namespace stepwell {

template <typename Collective>
auto LaneLoop::meet(std::string_view what, Collective collective) {
  const Doing meeting(link_.mailbox(), Progress::Activity::kMeeting, what);
  return without_blame(link_, what, collective);
}

LaneLoop::LaneLoop(RankLink& link, Communicator& group, const GpuStream& stream)
    : link_(link),
      poll_(poll_of(link)),
      split_(even_split(link.options().gradients.lanes, link.size())) {
  const GradientOptions& options = link.options().gradients;
  // Faulting in large buffers takes time, so this counts as start-up and has its deadline.
  meet("setting up the gradient sum", [&] {
    const Doing starting(link.mailbox(), Progress::Activity::kDeclared,
                         "setting up the gradient sum (timeouts.start)",
                         link.options().timeouts.start);
    communicator_ = group.duplicate(poll_);
    sum_ = make_sum(stream);
  });
  if (options.audit_steps > 0) auditor_.emplace(link, stream);
  // State in slices has to be written by all ranks, and is not whole once one of them is lost.
  const int shards = link.options().checkpoint.shards;
  if ((shards == 0 || shards >= link.size()) && !link.options().elastic) sliced_ = sum_->sliced();
}

std::unique_ptr<GradientSum> LaneLoop::make_sum(const GpuStream& stream) {
  const GradientOptions& options = link_.options().gradients;
  if (!options.device.is_gpu()) return communicator_->make_sum(options, poll_);
  std::unique_ptr<Network> network = communicator_->make_network();
  // A group with only a broadcast cannot gather, so its ranks find each other through the master.
  const Gather gather = [&, gathers = network != nullptr](const std::string& mine) {
    if (gathers) return communicator_->all_gather(mine, poll_);
    return typed_round(link_, "setting up NCCL", mine,
                       [](const std::vector<std::string>& all) { return all; });
  };
  return make_gpu_sum({options, {link_.rank(), link_.size(), gather}, &stream}, std::move(network),
                      split_, poll_);
}

void LaneLoop::move_lanes() {
  LaneSplit split = std::exchange(next_split_, {});
  const auto all_have_room = [&](const std::vector<std::string>& objections) {
    const auto first = std::ranges::find_if_not(objections, &std::string::empty);
    if (first == objections.end()) return true;
    link_.env().log.warn("the lanes stay where they were after all: {}", *first);
    return false;
  };
  if (!link_.options().gradients.device.is_gpu() ||
      typed_round(link_, "moving lanes", sum_->make_room(split), all_have_room)) {
    split_ = std::move(split);
  }
}

std::optional<Lane> LaneLoop::next_lane() {
  const Clock& clock = *link_.env().clock;
  if (phase_ == Phase::kLanesDone) return std::nullopt;
  if (phase_ == Phase::kBetweenSteps) {
    if (!next_split_.empty()) move_lanes();
    meet("the start of the step", [&] { sum_->begin_step(split_, poll_); });
    phase_ = Phase::kInLanes;
    phase_began_ = clock.now();
    lanes_ = 0;
    if (auditor_) auditor_->begin_step(split_);
  }
  link_.mailbox().with([](Rank& rank) { ++rank.progress.changes; });
  if (auditor_) auditor_->take_back();
  if (phase_ == Phase::kInLanes) {
    if (std::optional<Lane> lane = sum_->next_lane()) {
      ++lanes_;
      if (lane->data == nullptr) lane->data = lane->gradient.data();
      if (auditor_) auditor_->handed_out(*lane);
      return lane;
    }
    phase_ = Phase::kInAudit;
    lane_time_ = clock.now() - phase_began_;
  }
  if (std::optional<Lane> again = auditor_ ? auditor_->next_lane() : std::nullopt) return again;
  phase_ = Phase::kLanesDone;
  phase_began_ = clock.now();
  return std::nullopt;
}

void LaneLoop::ready(std::size_t from) {
  if (auditor_ && auditor_->reads_lane()) return;
  without_blame(link_, "the gradient sum", [&] { sum_->ready(from); });
}

bool LaneLoop::sends_early() const {
  const InPlaceSum* const sum = sum_->in_place();
  return sum != nullptr && sum->sends_early() && !(auditor_ && auditor_->reads_lane());
}

void LaneLoop::spread(std::span<const InPlaceSum::Piece> pieces) {
  meet("sharing the new weights", [&] { sum_->in_place()->spread(pieces, poll_); });
}

std::optional<std::vector<Slice>> LaneLoop::own_slices() const {
  return sliced_ != nullptr ? std::optional(sliced_->own_slices()) : std::nullopt;
}

void LaneLoop::sum_early() {
  early_sum_ = meet("the gradient sum", [&] { return sum_->finish(poll_); });
}

std::span<const float> LaneLoop::reduce() {
  if (!early_sum_) sum_early();
  end_step();
  return *std::exchange(early_sum_, std::nullopt);
}

std::span<const float> LaneLoop::reduce_and_update(std::span<float> weights,
                                                   const Run::Update& update) {
  if (sliced_ == nullptr) {
    const std::span<const float> sum = reduce();
    update(0, sum.first(weights.size()));
    return sum.subspan(weights.size());
  }
  const auto sum = meet("the gradient sum", [&] { return sliced_->finish_own_slices(poll_); });
  const auto copy = [&](std::span<const float> from, float* to, std::size_t begin,
                        std::size_t end) {
    if (begin < end) std::copy(&from[begin], from.data() + end, to + begin);
  };
  const Instant update_began = link_.env().clock->now();
  // The new weights take the place of their sum, and travel as it would.
  for (const auto [begin, size] : sliced_->own_slices()) {
    const std::size_t end = std::min(begin + size, weights.size());
    if (begin < end) update(begin, sum.subspan(begin, end - begin));
    copy(weights, sum.data(), begin, end);
  }
  // The balancer takes the sum's time for traffic, which the update is not.
  phase_began_ += link_.env().clock->now() - update_began;
  meet("the gradient sum", [&] { sliced_->gather_slices(poll_); });
  end_step();
  std::size_t done = 0;
  for (const auto [begin, size] : sliced_->own_slices()) {
    copy(sum, weights.data(), std::exchange(done, begin + size), std::min(begin, weights.size()));
  }
  copy(sum, weights.data(), done, weights.size());
  return sum.subspan(weights.size());
}

void LaneLoop::end_step() {
  phase_ = Phase::kBetweenSteps;
  const Duration sum_time = link_.env().clock->now() - phase_began_;
  link_.mailbox().with([&](Rank& rank) {
    Pace& pace = rank.pace;
    ++pace.steps;
    pace.lanes += lanes_;
    pace.lane_time += lane_time_;
    pace.sum_time += sum_time;
  });
}

}  // namespace stepwell
