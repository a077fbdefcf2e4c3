#include "worker/curves/pace_meter.h"

#include <algorithm>

namespace stepwell {
namespace {

constexpr Duration kPaceWindow = std::chrono::seconds(2);

}  // namespace

PaceMeter::PaceMeter(int ranks, std::int64_t first_step, Instant now)
    : first_{now, first_step, {}},
      windows_(static_cast<std::size_t>(ranks), Window{first_, first_, first_}),
      slow_ranks_(ranks, first_step, now) {}

void PaceMeter::observe(int rank, const to_master::Beat& beat, Instant now) {
  slow_ranks_.observe(rank, beat, now);
  Window& window = windows_[static_cast<std::size_t>(rank)];
  if (beat.progress.step <= window.last.step) return;
  // The first move may be over the steps of an import, so it counts only until there is another.
  if (++window.moves == 2) {
    window.start = window.next_start = window.last;
    if (rank == 0) first_ = window.last;
  }
  window.last = {now, beat.progress.step, beat.pace};
  if (now - window.next_start.at >= kPaceWindow) {
    window.start = std::exchange(window.next_start, window.last);
  }
}

void PaceMeter::describe(const Membership& members, Instant now, Heartbeat& heartbeat) const {
  const auto step_time = [&](const Sample& from, const Sample& to) -> std::optional<Duration> {
    const std::int64_t steps = to.step - from.step;
    if (steps == 0) return std::nullopt;
    // A rank that stands still must not keep the speed that it had.
    return std::max((to.at - from.at) / steps, (now - kPaceWindow - from.at) / (steps + 1));
  };
  heartbeat.step_time = step_time(first_, windows_.front().last);

  std::vector<RunStatus::Rank>& ranks = heartbeat.ranks;
  ranks.reserve(windows_.size());
  for (const auto& [start, next_start, last, moves] : windows_) {
    const int rank = static_cast<int>(ranks.size());
    const std::int64_t sums = last.pace.steps - start.pace.steps;
    std::optional<Duration> work_time;
    if (sums > 0) work_time = (last.pace.lane_time - start.pace.lane_time) / sums;
    const Progress& progress = members.progress(rank);
    const bool in_own_code = progress.activity == Progress::Activity::kWorking;
    ranks.push_back({rank, members.roster().host(rank), last.step, step_time(start, last),
                     work_time, in_own_code ? "" : progress.what, slow_ranks_.waiting(rank)});
  }
  if (ranks.size() <= kMaxRanksInHeartbeat) return;
  sort_slowest_first(ranks);
  ranks.resize(kMaxRanksInHeartbeat);
  std::ranges::sort(ranks, {}, &RunStatus::Rank::rank);
}

}  // namespace stepwell
