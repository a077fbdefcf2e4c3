#include "worker/curves/slow_ranks.h"

#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <random>
#include <set>

namespace stepwell::test {
namespace {

using namespace std::chrono_literals;
using Names = std::set<std::string>;

// Ranks that work, and then wait for the last of them. Time goes in samples of 50 ms, each of which
// sees a rank at a random moment; every second sample is followed by a beat.
class WaitingRanks {
 public:
  // The seconds that a rank works in a step which begins at that second.
  using Work = std::function<double(int rank, double at)>;

  WaitingRanks(int ranks, int on_a_host)
      : slow_(ranks, 0, {}), beats_(static_cast<std::size_t>(ranks)), work_(beats_.size()) {
    for (int rank = 0; rank < ranks; ++rank) {
      roster_.hosts.push_back(fmt::format("n{}", rank / on_a_host));
    }
  }

  void run(double seconds, const Work& work) {
    for (const double end = now_ + seconds; now_ < end;) {
      now_ += 0.05;
      while (now_ >= step_began_ + step_time_) next_step(work);
      sample();
      if (++samples_ % 2 == 0) beat();
    }
  }

  double uniform(double low, double high) {
    return std::uniform_real_distribution(low, high)(random_);
  }

  std::vector<int> lanes;  // by rank, in a job by lanes
  bool rank_0_declares = false;
  bool stalled = false;

  Names ever_named;
  Names named;
  double factor = 0;
  double lost = 0;

 private:
  void next_step(const Work& work) {
    for (std::size_t rank = 0; rank < beats_.size(); ++rank) {
      ++beats_[rank].progress.step;
      if (lanes.empty()) continue;
      Pace& pace = beats_[rank].pace;
      ++pace.steps;
      pace.lanes += lanes[rank];
      pace.lane_time += from_seconds(work_[rank]);
      pace.sum_time += from_seconds(step_time_ - work_[rank]);
    }
    step_began_ += step_time_;
    for (std::size_t rank = 0; rank < work_.size(); ++rank) {
      work_[rank] = work(static_cast<int>(rank), step_began_);
    }
    step_time_ = std::ranges::max(work_) + 0.005;
  }

  void sample() {
    for (std::size_t rank = 0; rank < beats_.size(); ++rank) {
      const bool waits = uniform(0, step_time_) > work_[rank];
      const bool declares = rank == 0 && rank_0_declares && uniform(0, step_time_) > work_[1];
      beats_[rank].progress.activity =
          declares ? Progress::Activity::kDeclared : Progress::Activity::kWorking;
      if (!lanes.empty()) continue;
      beats_[rank].pace.watched += 50ms;
      if (waits) beats_[rank].pace.waited += 50ms;
    }
  }

  void beat() {
    const Instant now(from_seconds(now_));
    for (std::size_t rank = 0; rank < beats_.size(); ++rank) {
      slow_.observe(static_cast<int>(rank), beats_[rank], now);
    }
    const std::optional<SlowRanks::Verdict> verdict = slow_.review(roster_, stalled, now);
    if (!verdict) return;
    named.clear();
    for (const RunStatus::Slow& slow : verdict->slow) {
      named.insert(slow.whole_host ? slow.host : fmt::format("{}", fmt::join(slow.ranks, ",")));
      factor = slow.factor;
    }
    ever_named.insert(named.begin(), named.end());
    lost += to_seconds(verdict->lost);
  }

  SlowRanks slow_;
  Roster roster_;
  std::vector<to_master::Beat> beats_;
  std::vector<double> work_;
  std::mt19937 random_{13};
  double now_ = 0;
  double step_began_ = 0;
  double step_time_ = 0;
  int samples_ = 0;
};

double even_work(int /*rank*/, double /*at*/) { return 0.05; }
double rank_1_is_slow(int rank, double /*at*/) { return rank == 1 ? 0.1 : 0.05; }

TEST(SlowRanks, ARankTwiceAsSlowIsNamedSoonAndCostsWhatItAdds) {
  for (const int ranks : {2, 8, 1000}) {
    SCOPED_TRACE(ranks);
    WaitingRanks job(ranks, 8);
    job.run(20, rank_1_is_slow);
    EXPECT_EQ(job.named, Names{"1"});
    job.run(20, rank_1_is_slow);
    EXPECT_NEAR(job.factor, 2, 0.3);
    job.run(25, even_work);
    EXPECT_EQ(job.named, Names{});
    EXPECT_EQ(job.ever_named, Names{"1"});
    EXPECT_NEAR(job.lost, 40 * 0.05 / 0.105, 2.5);
  }
}

TEST(SlowRanks, ARankThatRecoversIsSoonCleared) {
  WaitingRanks job(4, 4);
  job.run(100, rank_1_is_slow);
  job.run(12, even_work);
  EXPECT_EQ(job.named, Names{});
}

TEST(SlowRanks, ASlowRankShowsThroughUnevenSteps) {
  WaitingRanks job(4, 4);
  job.run(20,
          [&](int rank, double at) { return rank_1_is_slow(rank, at) * job.uniform(0.5, 1.5); });
  EXPECT_EQ(job.named, Names{"1"});
}

TEST(SlowRanks, AHostIsNamedIfAllItsRanksAreSlow) {
  WaitingRanks job(16, 4);
  job.run(25, [](int rank, double /*at*/) { return rank / 4 == 2 || rank == 5 ? 0.1 : 0.05; });
  EXPECT_EQ(job.named, (Names{"5", "n2"}));
}

TEST(SlowRanks, ASmallDifferenceIsNamedOnceItHasLasted) {
  WaitingRanks job(4, 4);
  job.run(90, [](int rank, double /*at*/) { return rank == 3 ? 0.0625 : 0.05; });
  EXPECT_EQ(job.ever_named, Names{"3"});
}

TEST(SlowRanks, UnevenStepsAndStragglersThatTakeTurnsNameNobody) {
  for (const int ranks : {2, 3, 64}) {
    for (const double scale : {0.02, 0.5, 3.0}) {
      SCOPED_TRACE(fmt::format("{} ranks, steps of {} s", ranks, scale));
      WaitingRanks job(ranks, 2);
      job.run(600, [&](int /*rank*/, double /*at*/) { return scale * job.uniform(0.1, 2); });
      job.run(200, [&](int rank, double at) {
        return static_cast<int>(at / 8) % ranks == rank ? 3 * scale : scale;
      });
      EXPECT_EQ(job.ever_named, Names{});
    }
  }
}

TEST(SlowRanks, DeclaredWorkAndStallsAreNoSlowness) {
  WaitingRanks declaring(4, 4);
  declaring.rank_0_declares = true;
  declaring.run(200, [](int rank, double /*at*/) { return rank == 0 ? 0.15 : 0.05; });
  EXPECT_EQ(declaring.ever_named, Names{});

  WaitingRanks stalling(4, 4);
  stalling.stalled = true;
  stalling.run(400, [](int rank, double /*at*/) { return rank == 0 ? 10 : 0.05; });
  EXPECT_EQ(stalling.ever_named, Names{});
}

TEST(SlowRanks, ByLanesARankIsJudgedOnItsTimeForALane) {
  WaitingRanks uneven(2, 2);
  uneven.lanes = {1, 2};
  uneven.run(100, rank_1_is_slow);
  EXPECT_EQ(uneven.ever_named, Names{});

  WaitingRanks even(2, 2);
  even.lanes = {2, 2};
  even.run(30, rank_1_is_slow);
  EXPECT_EQ(even.named, Names{"1"});
  EXPECT_NEAR(even.lost, 30 * 0.05 / 0.105, 1.5);

  // Lanes have moved away from it, so nobody waits.
  WaitingRanks balanced(2, 2);
  balanced.lanes = {4, 2};
  balanced.run(30, even_work);
  EXPECT_EQ(balanced.named, Names{"1"});
  EXPECT_NEAR(balanced.lost, 0, 0.1);
}

}  // namespace
}  // namespace stepwell::test
