#include "coordinator/balancer.h"
#include "coordinator/handshake.h"
#include "tests/support/helpers.h"

namespace stepwell {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

TEST(Handshake, NamesTheOddRanksWithBothValues) {
  const Roster roster{{"node05", "node06", "node07"}};
  const Handshake handshake({"x", "x", "y"});
  EXPECT_THAT(handshake.ranks_to_ask(), ElementsAre(0, 2));
  const Problem problem =
      handshake.explain(roster, {{{{"keras", "2.2.4"}}, {{"lr", "1"}}, {{"w", "F32 [2]"}}},
                                 {{{"keras", "2.3.1"}}, {{"lr", "1"}}, {}}});
  EXPECT_THAT(problem.message,
              HasSubstr("rank 2 (node07) has keras 2.3.1; ranks 0-1 have 2.2.4\n"
                        "  rank 2 (node07) has tensor w (none); ranks 0-1 have F32 [2]\n"));
  EXPECT_THAT(problem.culprits, ElementsAre(2));
}

TEST(Handshake, AsksOnlyAFewRanksIfAllDiffer) {
  Roster roster;
  for (int rank = 0; rank < 100; ++rank) roster.hosts.push_back(std::to_string(rank));
  const Handshake handshake(roster.hosts);
  std::vector<Facts> facts;
  for (const int rank : handshake.ranks_to_ask()) {
    facts.push_back({.settings = {{"seed", std::to_string(rank)}}});
  }
  EXPECT_EQ(facts.size(), 16);
  const Problem problem = handshake.explain(roster, facts);
  EXPECT_THAT(problem.message, testing::HasSubstr("rank 1 (1) has seed 1;"));
  EXPECT_EQ(problem.culprits.size(), 99);
}

TEST(Handshake, KnowsThatRankZeroCanBeTheOddOne) {
  EXPECT_EQ(describe_odd_ranks({{"a", "b", "b"}}, "seed", {"2", "1", "1"}),
            "rank 0 (a) has seed 2; ranks 1-2 have 1");
  EXPECT_TRUE(Handshake({"x", "x"}).ranks_to_ask().empty());
}

// Two ranks with 16 lanes.
class Paces {
 public:
  void run(int windows, Duration lane0, Duration lane1, Duration sum = 100us) {
    for (int window = 0; window < windows; ++window) {
      now_ += 1s;
      add(0, split[1], lane0, sum);
      add(1, split[2] - split[1], lane1, sum);
      if (auto move = balancer_.review({{"a", "b"}}, now_)) {
        split = move->split;
        moves.push_back(move->description);
      }
    }
  }

  std::vector<int> split{0, 8, 16};
  std::vector<std::string> moves;

 private:
  void add(int rank, int lanes, Duration lane, Duration sum) {
    Pace& pace = paces_.at(static_cast<std::size_t>(rank));
    pace = {pace.steps + 10, pace.lanes + (10 * lanes), pace.lane_time + (10 * lanes * lane),
            pace.sum_time + (10 * sum)};
    balancer_.observe(rank, pace);
  }

  Instant now_{};
  Balancer balancer_{16, 2, now_};
  std::array<Pace, 2> paces_{};
};

TEST(Balancer, MovesLanesOffASlowRankAndBack) {
  Paces job;
  job.run(10, 1ms, 3ms);
  EXPECT_THAT(job.split, ElementsAre(0, 12, 16));
  job.run(10, 1ms, 1ms);
  EXPECT_THAT(job.split, ElementsAre(0, 8, 16));
  EXPECT_THAT(job.moves, ElementsAre(HasSubstr("rank 1 (b) takes 3.0 times"), HasSubstr("back")));
}

TEST(Balancer, LeavesEvenAVerySlowRankALaneToProveItselfWith) {
  Paces job;
  job.run(10, 100ms, 1ms);
  EXPECT_THAT(job.split, ElementsAre(0, 1, 16));
}

TEST(Balancer, IgnoresHiccupsSmallGainsAndGainsThatTrafficWouldEat) {
  Paces job;
  job.run(1, 1ms, 5ms);
  job.run(10, 1000us, 1200us);
  job.run(10, 1ms, 3ms, 20ms);
  EXPECT_THAT(job.moves, ElementsAre());
}

TEST(Messages, APaceThatWouldOverflowIsRefused) {
  EXPECT_TRUE(decode_to_master(encode(to_master::Beat{{}, {.recent_step = 24h}})));
  EXPECT_FALSE(decode_to_master(encode(to_master::Beat{{}, {.recent_step = Duration::max()}})));
  EXPECT_FALSE(decode_to_master(encode(to_master::Beat{{}, {.steps = -1}})));
}

TEST(Balancer, SaysWhenRanksWillIdle) {
  EXPECT_FALSE(describe_idle_ranks(8, 4));
  EXPECT_THAT(*describe_idle_ranks(8, 3), HasSubstr("11%"));
  EXPECT_THAT(*describe_idle_ranks(8, 12), HasSubstr("4 of the 12 ranks will idle"));
}

}  // namespace
}  // namespace stepwell
