#include "coordinator/audit.h"

#include <gmock/gmock.h>

#include <set>

namespace stepwell {
namespace {

TEST(AuditTest, EveryLaneIsCheckedOnOtherHostsWithItsProcessor) {
  const std::vector<Workplace> ranks{{0, 9}, {0, 9}, {1, 9}, {2, 8}, {3, 9}, {4, 8}};
  const std::vector<int> split{0, 2, 4, 5, 7, 7, 8};
  std::set<int> lanes;
  for (int turn = 0; turn < 12; ++turn) {
    const Audit audit = Audit::plan(turn, split, ranks).value();
    lanes.insert(audit.lane);
    EXPECT_TRUE(audit.lane >= split[audit.owner] && audit.lane < split[audit.owner + 1]);
    const Workplace owner = ranks[audit.owner];
    EXPECT_NE(ranks[audit.checker].host, owner.host);
    EXPECT_EQ(ranks[audit.checker].processor, owner.processor);
    ASSERT_EQ(audit.arbiter.has_value(), owner.processor == 9);
    if (!audit.arbiter) continue;
    EXPECT_EQ((std::set{owner.host, ranks[audit.checker].host, ranks[*audit.arbiter].host}).size(),
              3);
  }
  EXPECT_EQ(lanes.size(), 8);
}

TEST(AuditTest, HostsWithOtherProcessorsAreNotCompared) {
  EXPECT_FALSE(Audit::plan(0, {0, 1, 2, 3}, {{0, 8}, {0, 8}, {1, 9}}));
}

TEST(AuditTest, Verdicts) {
  const auto culprits = [](const AuditResults& results) {
    return judge_audit({0, 1, 0, 2}, results, {{"a", "b", "c"}}, 5).culprits;
  };
  using Ranks = std::vector<int>;
  EXPECT_EQ(culprits({"x", "x", "y", "y", "y"}), Ranks{1});
  EXPECT_EQ(culprits({"x", "x", "y", "y", "x"}), Ranks{0});
  EXPECT_EQ(culprits({"x", "x", "y", "y"}), (Ranks{0, 1}));
  EXPECT_EQ(culprits({"x", "y", "y", "y"}), Ranks{1});
  EXPECT_EQ(culprits({"x", "x", "y", "x"}), Ranks{0});
  EXPECT_EQ(culprits({"x", "x", "y", "y", "z"}), Ranks{});
  EXPECT_EQ(culprits({"x", "z", "y", "y", "y"}), Ranks{});
  EXPECT_EQ(culprits({"x", "y", "y", "x"}), Ranks{});
}

}  // namespace
}  // namespace stepwell
