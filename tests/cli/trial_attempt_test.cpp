#include "tests/support/faulty_store.h"
#include "tests/support/helpers.h"
#include "tools/sweep/attempt.h"
#include "tools/trials/folder_store.h"
#include "tools/trials/record.h"

namespace stepwell::sweep {
namespace {

class TrialAttemptTest : public testing::Test {
 protected:
  TrialAttemptTest() {
    site.env = Env::system();
    plain = open_store(folder.path().string(), site.env);
    site.root = faulty = std::make_shared<test::FaultyStore>(plain);
    site.probed = true;
  }

  // Runs `meanwhile` after the sweep has looked at the trial, just before its claim.
  TrialReport::Kind attempt(const std::function<void(const test::FaultyStore::Call&)>& meanwhile) {
    bool first = true;
    faulty->before = [&](const test::FaultyStore::Call& call) {
      if (call.writes() && std::exchange(first, false)) meanwhile(call);
    };
    const TrialOrder order{.name = "n=1", .words = {"touch", mark}, .sweep = "ours"};
    return attempt_trial(order, site, {}).kind;
  }

  TrialRecord newest() { return read_trial_record(*folder_store(plain, "n=1")).value(); }

  test::TempFolder folder;
  std::filesystem::path mark = folder.path() / "ran";
  std::shared_ptr<Store> plain;
  std::shared_ptr<test::FaultyStore> faulty;
  SweepSite site;
};

TEST_F(TrialAttemptTest, OfTwoSweepsThatSawATrialFreeOnlyTheFirstRunsIt) {
  const auto rival_claims = [&](const auto& /*call*/) {
    EXPECT_TRUE(
        add_trial_record(*folder_store(plain, "n=1"), site.env, {.number = 1, .sweep = "theirs"}));
  };
  EXPECT_EQ(attempt(rival_claims), TrialReport::Kind::kHeld);
  EXPECT_FALSE(exists(mark));
  EXPECT_EQ(newest().sweep, "theirs");
}

TEST_F(TrialAttemptTest, AClaimThatMeetsItsOwnFirstTryHolds) {
  const auto first_try_lands = [&](const auto& call) { plain->put(call.key, call.content); };
  EXPECT_EQ(attempt(first_try_lands), TrialReport::Kind::kCompleted);
  EXPECT_TRUE(exists(mark));
  EXPECT_EQ(newest().state, Trial::State::kCompleted);
}

}  // namespace
}  // namespace stepwell::sweep
