#include "coordinator/balancer.h"

#include <algorithm>
#include <limits>
#include <queue>

#include "base/error.h"
#include "base/text.h"

namespace stepwell {
namespace {

constexpr Duration kWindow = std::chrono::milliseconds(300);
constexpr std::int64_t kStepsPerWindow = 3;
// One bad window is noise: a save, or another process that woke up.
constexpr int kReviewsBeforeMoving = 2;
constexpr double kWorthMoving = 0.88;
constexpr double kWorthReturning = 1.02;

int lanes_of(const std::vector<int>& split, std::size_t rank) {
  return split[rank + 1] - split[rank];
}

}  // namespace

std::vector<int> even_split(int lanes, int ranks) {
  std::vector<int> split;
  split.reserve(static_cast<std::size_t>(ranks) + 1);
  for (std::int64_t rank = 0; rank <= ranks; ++rank) {
    split.push_back(static_cast<int>(rank * lanes / ranks));
  }
  return split;
}

std::optional<std::string> describe_idle_ranks(int lanes, int ranks) {
  if (lanes % ranks == 0) return std::nullopt;
  if (lanes < ranks) {
    return fmt::format(
        "{} of the {} ranks will idle, because the run has only {} lanes; use at most {} ranks, or "
        "start a new run with more train.lanes",
        ranks - lanes, ranks, lanes, lanes);
  }
  const int most = (lanes / ranks) + 1;
  return fmt::format(
      "{} lanes do not divide evenly over {} ranks, so ranks will idle for {:.0f}% of their time",
      lanes, ranks, 100.0 * (1.0 - (static_cast<double>(lanes) / most / ranks)));
}

Balancer::Balancer(int lanes, int ranks, Instant now)
    : even_(even_split(lanes, ranks)),
      current_(even_),
      latest_(static_cast<std::size_t>(ranks)),
      measured_(latest_.size()),
      lane_seconds_(latest_.size()),
      measured_at_(now) {}

std::optional<Balancer::Move> Balancer::review(const Roster& roster, Instant now) {
  if (now - measured_at_ < kWindow || !measure()) return std::nullopt;
  measured_at_ = now;
  auto split = better_split();
  reviews_in_favour_ = split ? reviews_in_favour_ + 1 : 0;
  if (reviews_in_favour_ < kReviewsBeforeMoving) return std::nullopt;
  reviews_in_favour_ = 0;
  STEPWELL_CHECK(split->size() == even_.size() && split->back() == even_.back());
  Move move{*split, describe(roster, *split)};
  current_ = std::move(*split);
  return move;
}

bool Balancer::measure() {
  for (std::size_t rank = 0; rank < latest_.size(); ++rank) {
    if (latest_[rank].steps - measured_[rank].steps < kStepsPerWindow) return false;
  }
  double least_lane = std::numeric_limits<double>::max();
  double least_sum = least_lane;
  for (std::size_t rank = 0; rank < latest_.size(); ++rank) {
    const Pace& from = measured_[rank];
    const Pace& to = latest_[rank];
    if (to.lanes > from.lanes) {
      lane_seconds_[rank] =
          to_seconds(to.lane_time - from.lane_time) / static_cast<double>(to.lanes - from.lanes);
      least_lane = std::min(least_lane, lane_seconds_[rank]);
    }
    least_sum = std::min(least_sum, to_seconds(to.sum_time - from.sum_time) /
                                        static_cast<double>(to.steps - from.steps));
  }
  // A rank that has never had a lane is given the benefit of the doubt.
  std::replace(lane_seconds_.begin(), lane_seconds_.end(), 0.0, least_lane);
  // The rank that arrives last waits for nobody, so its time in the sum is the traffic's cost.
  if (current_ == even_) even_sum_seconds_ = least_sum;
  measured_ = latest_;
  return true;
}

std::vector<int> Balancer::fastest_split() const {
  const std::size_t ranks = lane_seconds_.size();
  // Where possible a rank keeps one lane, or nobody would notice its recovery.
  const int least = static_cast<std::size_t>(even_.back()) >= ranks ? 1 : 0;
  std::vector<int> counts(ranks, least);
  using Bid = std::pair<double, std::size_t>;  // when the rank would be done with one more lane
  std::priority_queue<Bid, std::vector<Bid>, std::greater<>> bids;
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    bids.emplace(lane_seconds_[rank] * (least + 1), rank);
  }
  for (int left = even_.back() - (least * static_cast<int>(ranks)); left > 0; --left) {
    const std::size_t rank = bids.top().second;
    bids.pop();
    bids.emplace(lane_seconds_[rank] * (++counts[rank] + 1), rank);
  }
  std::vector<int> split{0};
  for (const int count : counts) split.push_back(split.back() + count);
  return split;
}

double Balancer::step_seconds(const std::vector<int>& split) const {
  double slowest = 0;
  for (std::size_t rank = 0; rank < lane_seconds_.size(); ++rank) {
    slowest = std::max(slowest, lane_seconds_[rank] * lanes_of(split, rank));
  }
  // Ranges that cut across the tree send up to twice the partial sums.
  return slowest + (even_sum_seconds_ * (split == even_ ? 1 : 2));
}

std::optional<std::vector<int>> Balancer::better_split() const {
  std::vector<int> fastest = fastest_split();
  const double now = step_seconds(current_);
  const double best = step_seconds(fastest);
  const double even = step_seconds(even_);
  if (current_ != even_ && even <= now * kWorthReturning && best >= even * kWorthMoving) {
    return even_;
  }
  if (best < now * kWorthMoving) return fastest;
  return std::nullopt;
}

std::string Balancer::describe(const Roster& roster, const std::vector<int>& split) const {
  std::vector<std::string> counts;
  counts.reserve(lane_seconds_.size());
  for (std::size_t rank = 0; rank < lane_seconds_.size(); ++rank) {
    counts.push_back(std::to_string(lanes_of(split, rank)));
  }
  const std::string shares = join(counts, ", ", 16);
  if (split == even_) return fmt::format("moved lanes back to an even split: {}", shares);
  const auto [fastest, slowest] = std::minmax_element(lane_seconds_.begin(), lane_seconds_.end());
  return fmt::format("moved lanes, as {} takes {:.1f} times as long for one as the fastest: {}",
                     roster.name(static_cast<int>(slowest - lane_seconds_.begin())),
                     *slowest / *fastest, shares);
}

}  // namespace stepwell
