#pragma once

#include <stepwell/reader.h>

#include <deque>

#include "base/env.h"
#include "coordinator/messages.h"
#include "coordinator/roster.h"

namespace stepwell {

// Finds the ranks that are steadily slower than the rest. Steps take equally long on all ranks, so
// it goes by their waiting, in windows of whole steps. It owns no thread or clock.
class SlowRanks {
 public:
  struct Verdict {
    std::vector<RunStatus::Slow> slow;  // the slowest first
    Duration lost{0};                   // to them, and in no earlier verdict
    Duration span{0};                   // the time over which that was lost
  };

  SlowRanks(int ranks, std::int64_t first_step, Instant now);

  void observe(int rank, const to_master::Beat& beat, Instant now);

  // A new verdict about once a second, or once a step if that is longer.
  [[nodiscard]] std::optional<Verdict> review(const Roster& roster, bool stalled, Instant now);

  // The share of its time that the rank has lately spent waiting, if that is measured.
  [[nodiscard]] std::optional<double> waiting(int rank) const { return member(rank).waiting; }

 private:
  struct Tally {
    Duration time{0};
    Duration waited{0};
    Duration set_aside{0};  // in declared work and saves
    Duration in_lanes{0};
    std::int64_t lanes = 0;
    std::int64_t sums = 0;
  };
  struct Member {
    Instant heard_at;
    std::int64_t step = 0;
    Pace pace;
    Tally so_far;       // since its last window
    Tally whole_steps;  // the same, up to the end of its last step
    bool has_stepped = false;
    std::optional<double> waiting;
  };
  // Shares of a window's time; NaN where nothing was measured.
  struct Shares {
    float waited = 0;
    float busy = 0;
    float load = 0;  // `busy`, had the rank an even share of the lanes
  };
  struct Window {
    Duration length{0};
    std::vector<Shares> ranks;
    bool counted = false;  // its loss is in a verdict
  };
  struct Test {
    std::size_t windows = 0;
    double least_factor = 0;
    double least_excess = 0;
  };

  [[nodiscard]] const Member& member(int rank) const {
    return members_[static_cast<std::size_t>(rank)];
  }
  [[nodiscard]] std::vector<Shares> take_shares();
  [[nodiscard]] std::vector<double> means(std::size_t windows, float Shares::* share) const;
  [[nodiscard]] bool is_steady(std::size_t rank, std::size_t typical, std::size_t windows) const;
  [[nodiscard]] Verdict judge(const Test& test, const Roster& roster);

  std::vector<Member> members_;
  std::size_t stepped_ = 0;
  Instant window_began_;
  int spoiled_windows_ = 1;     // the first has the first step
  std::deque<Window> windows_;  // the newest first
};

}  // namespace stepwell
