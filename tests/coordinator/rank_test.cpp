#include "coordinator/rank.h"

#include <gtest/gtest.h>

namespace stepwell {
namespace {

class RankTest : public testing::Test {
 protected:
  RankTest() { rank.begin_training({"owner", 10, 1}, 0); }

  void fail_save(std::int64_t number) {
    (void)rank.receive(to_rank::SaveVerdict{number, 0, Problem{ErrorCode::kTimeout, "late"}});
  }

  Rank rank;
};

TEST_F(RankTest, KeepsVerdictsOnSavesThatItHasYetToBegin) {
  fail_save(1);
  fail_save(2);
  ASSERT_TRUE(rank.arrive(11, {}));
  EXPECT_FALSE(rank.begin_save().stuck);
  EXPECT_FALSE(rank.saving());
  const Rank::Save again = rank.begin_save();
  EXPECT_TRUE(again.stuck);
  EXPECT_EQ(again.begun.id.attempt, 2);
  rank.shards_written(1);
  EXPECT_FALSE(rank.begin_save().stuck);
  EXPECT_EQ(rank.saving(), 11);
  EXPECT_EQ(rank.published_step(), 10);
}

TEST_F(RankTest, AbortsOnAVerdictThatItsShardsCannotHaveEarned) {
  ASSERT_TRUE(rank.arrive(11, {}));
  (void)rank.begin_save();
  EXPECT_DEATH((void)rank.receive(to_rank::SaveVerdict{1}), "writing_");
}

TEST_F(RankTest, AbortsOnADecisionForAStepThatItMayHavePassed) {
  ASSERT_TRUE(rank.receive(to_rank::Proposal{}));
  EXPECT_FALSE(rank.arrive(11, {}));
  EXPECT_DEATH((void)rank.receive(to_rank::Decision{10}), "promised_");
}

}  // namespace
}  // namespace stepwell
