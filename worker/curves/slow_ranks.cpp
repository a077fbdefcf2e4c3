#include "worker/curves/slow_ranks.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "worker/inspection/inspector.h"

namespace stepwell {
namespace {

constexpr Duration kShortestWindow = std::chrono::seconds(1);
constexpr std::size_t kFewWindows = 16;
constexpr std::size_t kManyWindows = 64;
constexpr std::size_t kQuarters = 4;
// In standard errors. It is high because every rank is tested again in every window.
constexpr double kSignificance = 6;
constexpr double kUnevennessWeight = 4;
constexpr double kLeastLoad = 0.01;

// The lower median, so that of two ranks or two hosts the faster sets the standard.
std::optional<std::size_t> typical_rank(const std::vector<double>& loads) {
  std::vector<std::size_t> known;
  for (std::size_t rank = 0; rank < loads.size(); ++rank) {
    if (!std::isnan(loads[rank])) known.push_back(rank);
  }
  if (known.size() < 2) return std::nullopt;
  const auto middle = known.begin() + ((std::ssize(known) - 1) / 2);
  std::ranges::nth_element(known, middle, {}, [&](std::size_t rank) { return loads[rank]; });
  return *middle;
}

std::vector<RunStatus::Slow> group_by_host(const std::map<int, double>& factors,
                                           const Roster& roster) {
  std::map<std::string, RunStatus::Slow> by_host;
  for (const auto& [rank, factor] : factors) {
    RunStatus::Slow& slow = by_host[roster.host(rank)];
    slow.ranks.push_back(rank);
    slow.factor += (factor - slow.factor) / static_cast<double>(slow.ranks.size());
    slow.whole_host = true;
  }
  for (int rank = 0; rank < roster.size(); ++rank) {
    const auto found = by_host.find(roster.host(rank));
    if (found != by_host.end() && !factors.contains(rank)) found->second.whole_host = false;
  }
  std::vector<RunStatus::Slow> all;
  all.reserve(by_host.size());
  for (auto& [host, slow] : by_host) all.emplace_back(std::move(slow)).host = host;
  std::ranges::stable_sort(all, std::greater(), &RunStatus::Slow::factor);
  return all;
}

}  // namespace

SlowRanks::SlowRanks(int ranks, std::int64_t first_step, Instant now)
    : members_(static_cast<std::size_t>(ranks), Member{.heard_at = now, .step = first_step}),
      window_began_(now) {}

void SlowRanks::observe(int rank, const to_master::Beat& beat, Instant now) {
  using Activity = Progress::Activity;
  Member& member = members_[static_cast<std::size_t>(rank)];
  const Duration elapsed = now - std::exchange(member.heard_at, now);
  const Pace before = std::exchange(member.pace, beat.pace);
  const Pace& pace = beat.pace;
  const Activity activity = beat.progress.activity;
  const bool set_aside = activity == Activity::kDeclared || activity == Activity::kWaiting;

  Tally& tally = member.so_far;
  if (pace.steps > 0) {
    tally.time += elapsed;
    tally.waited += pace.sum_time - before.sum_time;
    tally.in_lanes += pace.lane_time - before.lane_time;
    tally.lanes += pace.lanes - before.lanes;
    tally.sums += pace.steps - before.steps;
  } else if (pace.watched == Duration::zero()) {
    tally = {};
  } else if (set_aside) {
    tally.time += elapsed;
  } else {
    tally.time += pace.watched - before.watched;
    tally.waited += pace.waited - before.waited;
  }
  if (set_aside) tally.set_aside += elapsed;

  if (beat.progress.step <= member.step) return;
  member.step = beat.progress.step;
  member.whole_steps = tally;
  if (!std::exchange(member.has_stepped, true)) ++stepped_;
}

std::vector<SlowRanks::Shares> SlowRanks::take_shares() {
  const auto lanes_per_step = [](const Tally& tally) {
    return tally.sums > 0 ? static_cast<double>(tally.lanes) / static_cast<double>(tally.sums) : 0;
  };
  double even_lanes = 0;
  for (const Member& member : members_) even_lanes += lanes_per_step(member.whole_steps);
  even_lanes = std::max(even_lanes / static_cast<double>(members_.size()), 1.0);

  std::vector<Shares> all;
  all.reserve(members_.size());
  for (Member& member : members_) {
    const Tally steps = std::exchange(member.whole_steps, {});
    Tally& rest = member.so_far;
    rest = {rest.time - steps.time,           rest.waited - steps.waited,
            rest.set_aside - steps.set_aside, rest.in_lanes - steps.in_lanes,
            rest.lanes - steps.lanes,         rest.sums - steps.sums};
    member.has_stepped = false;

    const auto share = [&](Duration part) {
      return steps.time > Duration::zero() ? to_seconds(part) / to_seconds(steps.time) : NAN;
    };
    const double busy = 1 - share(steps.waited + steps.set_aside);
    double load = busy;
    if (steps.sums > 0) {
      load += steps.lanes > 0 ? share(steps.in_lanes) * ((even_lanes / lanes_per_step(steps)) - 1)
                              : NAN;
    }
    all.push_back({static_cast<float>(share(steps.waited)), static_cast<float>(busy),
                   static_cast<float>(load)});
  }
  stepped_ = 0;
  return all;
}

std::vector<double> SlowRanks::means(std::size_t windows, float Shares::* share) const {
  std::vector<double> all(members_.size());
  for (std::size_t window = 0; window < windows; ++window) {
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      all[rank] += windows_[window].ranks[rank].*share / static_cast<double>(windows);
    }
  }
  return all;
}

bool SlowRanks::is_steady(std::size_t rank, std::size_t typical, std::size_t windows) const {
  const auto count = static_cast<double>(windows);
  std::array<double, kQuarters> quarters{};
  double mean = 0;
  double squares = 0;
  double sampling = 0;
  for (std::size_t i = 0; i < windows; ++i) {
    const Window& window = windows_[i];
    const double excess = window.ranks[rank].load - window.ranks[typical].load;
    quarters[i * kQuarters / windows] += excess * kQuarters / count;
    mean += excess / count;
    squares += excess * excess;
    const double samples = to_seconds(window.length) / to_seconds(kSampleInterval);
    for (const std::size_t one : {rank, typical}) {
      const double busy = std::clamp<double>(window.ranks[one].busy, 0, 1);
      sampling += busy * (1 - busy) / samples / count;
    }
  }
  // The sampling's spread is known. That of uneven steps is only estimated, and a few windows can
  // agree by chance, so it counts several times.
  const double seen = (squares - (count * mean * mean)) / (count - 1);
  const double variance = sampling + (kUnevennessWeight * std::max(seen - sampling, 0.0));
  return mean >= kSignificance * std::sqrt(variance / count) &&
         std::ranges::min(quarters) >= mean / 2;
}

SlowRanks::Verdict SlowRanks::judge(const Test& test, const Roster& roster) {
  if (windows_.size() < test.windows) return {};
  const std::vector<double> loads = means(test.windows, &Shares::load);
  const std::optional<std::size_t> typical = typical_rank(loads);
  if (!typical) return {};
  const double usual = std::max(loads[*typical], kLeastLoad);
  const std::vector<double> busy = means(test.windows, &Shares::busy);
  std::map<int, double> factors;
  std::optional<std::size_t> waits_least;
  for (std::size_t rank = 0; rank < loads.size(); ++rank) {
    if (loads[rank] >= std::max(usual * test.least_factor, usual + test.least_excess) &&
        is_steady(rank, *typical, test.windows)) {
      factors[static_cast<int>(rank)] = loads[rank] / usual;
      if (!waits_least || busy[rank] > busy[*waits_least]) waits_least = rank;
    }
  }
  if (!waits_least) return {};

  Verdict verdict{group_by_host(factors, roster)};
  double lost = 0;
  for (std::size_t i = 0; i < test.windows && !std::exchange(windows_[i].counted, true); ++i) {
    const Window& window = windows_[i];
    lost +=
        (window.ranks[*waits_least].busy - window.ranks[*typical].busy) * to_seconds(window.length);
    verdict.span += window.length;
  }
  verdict.lost = from_seconds(std::clamp(lost, 0.0, to_seconds(verdict.span)));
  return verdict;
}

std::optional<SlowRanks::Verdict> SlowRanks::review(const Roster& roster, bool stalled,
                                                    Instant now) {
  // Ranks need not end the stalled step in the same window.
  if (stalled) spoiled_windows_ = 2;
  if (stepped_ < members_.size() || now - window_began_ < kShortestWindow) return std::nullopt;
  Window window{now - std::exchange(window_began_, now), take_shares()};
  if (spoiled_windows_ > 0) {
    --spoiled_windows_;
    return std::nullopt;
  }
  windows_.push_front(std::move(window));
  if (windows_.size() > kManyWindows) windows_.pop_back();

  const std::vector<double> waited = means(std::min(windows_.size(), kFewWindows), &Shares::waited);
  for (std::size_t rank = 0; rank < waited.size(); ++rank) {
    members_[rank].waiting =
        std::isnan(waited[rank]) ? std::nullopt : std::optional(std::clamp(waited[rank], 0.0, 1.0));
  }
  // A large difference is named soon, and a small one once it has lasted.
  Verdict verdict = judge({kFewWindows, 1.4, 0.15}, roster);
  return verdict.slow.empty() ? judge({kManyWindows, 1.15, 0.1}, roster) : verdict;
}

}  // namespace stepwell
