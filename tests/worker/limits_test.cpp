#include "tests/worker/ranks.h"
#include "worker/control/rank_link.h"
#include "worker/layout/job_layout.h"

namespace stepwell::test {
namespace {

TEST_F(RunTest, RefusesTooManyRanksBeforeItConnectsThem) {
  const Group group = Group::from_broadcast(0, kMaxRanksInJob + 1, true, [](std::string&) {});
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"65537 ranks, and the limit is 65536"},
                     [&] { const Run run(group, options); }));
}

TEST(JobLayout, RefusesTooManyBoxesBeforeAnyIsSent) {
  const Roster roster{{"a", "b"}};
  std::vector<HoldingsSummary> summaries(2, {.boxes = kMaxBoxesInJob / 2});
  EXPECT_NO_THROW(JobLayout(roster, summaries));
  summaries[0].tensors = 1;
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"8388609 distinct boxes", "the limit is 8388608"},
                     [&] { const JobLayout layout(roster, summaries); }));
}

// Rank 0's control thread is to send it, and cannot.
TEST_F(RunTest, AMessageThatIsTooLongFailsTheJobAndNotTheProcess) {
  std::promise<std::string> invitation;
  const std::shared_future<std::string> sent = invitation.get_future();
  const auto take_part = [&](int rank) {
    const Group group = Group::from_broadcast(rank, 2, true, [&](std::string& message) {
      if (rank == 0) invitation.set_value(message);
      message = sent.get();
    });
    RankContext context(options);
    RankLink link(group.communicator(), context);
    const auto too_long = [](const auto& /*parts*/) {
      std::vector<std::string> answers(2);
      answers[1].resize(kMaxFrameSize);
      return answers;
    };
    EXPECT_TRUE(throws(ErrorCode::kInvalid, {"rank 0", "over the limit of 1"}, [&] {
      for (int i = 0; i < 2; ++i) (void)link.scatter("a round", "", too_long);
    }));
  };
  const std::jthread other(take_part, 1);
  take_part(0);
}

}  // namespace
}  // namespace stepwell::test
