#include <random>

#include "coordinator/step_gate.h"
#include "tests/coordinator/scripted_job.h"

namespace stepwell {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

using Job = ScriptedJob;

TEST(Commit, ElectsNobodyUntilEveryShardHasLanded) {
  Job job;
  job.begin_save(10);
  job.write({0, 1, 1, 3});
  EXPECT_THAT(job.elected, IsEmpty());
  EXPECT_EQ(job.master.save_status()->waiting_for, "rank 2 (n2)");
  job.write({2});
  EXPECT_THAT(job.elected, ElementsAre(0));
  EXPECT_THAT(job.verdicts, IsEmpty());
}

TEST(Commit, RotatesWritersAndSkipsOneThatIsSilent) {
  Job job;
  for (int step = 1; step <= 6; ++step) {
    job.begin_save(step);
    job.write({0, 1, 2});
    if (step == 6) {
      job.silent = {1};
      job.pass(40s);
    }
    job.write({3});
    job.from(job.elected.back(), to_master::PublishResult{job.number, job.elected.back()});
  }
  EXPECT_THAT(job.elected, ElementsAre(0, 1, 2, 3, 0, 2));
  EXPECT_EQ(job.verdicts.size(), 6);
}

TEST(Commit, ReplacesAStalledWriterAndAcceptsEitherOnesSuccess) {
  Job job;
  job.begin_save(10);
  job.write({0, 1, 2, 3});
  job.pass(91s);
  EXPECT_THAT(job.elected, ElementsAre(0, 1));
  job.from(0, to_master::PublishResult{1, 0});
  job.from(1, to_master::PublishResult{1, 0});
  ASSERT_EQ(job.verdicts.size(), 1);
  EXPECT_FALSE(job.verdicts[0].problem);
  EXPECT_THAT(job.log, HasSubstr("rank 1 (n1) replaces the writer"));
}

TEST(Commit, BelievesTheLogOverItsWritersSilence) {
  Job job;
  job.begin_save(10);
  job.write({0, 1, 2, 3});
  job.pass(271s);
  EXPECT_EQ(job.abandons, 1);
  EXPECT_THAT(job.verdicts, IsEmpty());
  job.master.abandoned(1, 2, job.now);
  job.collect();
  ASSERT_EQ(job.verdicts.size(), 1);
  EXPECT_FALSE(job.verdicts[0].problem);
}

TEST(Commit, NamesTheRankWhoseShardsNeverLand) {
  Job job({.timeouts = {.save = 100s}});
  job.begin_save(10);
  job.write({0, 1, 3});
  job.pass(191s);  // the log does not answer either
  ASSERT_EQ(job.verdicts.size(), 1);
  EXPECT_THAT(job.verdicts[0].problem->message, HasSubstr("shards of rank 2 (n2) did not land"));
  EXPECT_THAT(job.elected, IsEmpty());
}

TEST(Commit, GivesARankItsTimeForTheShardsAfterItsDeclaredWork) {
  Job job({.timeouts = {.save = 100s}});
  job.is(2, Activity::kDeclared, 0, 400s);
  job.from(0, to_master::SaveBegun{1, {10, "0123abcd", 1}});
  job.pass(300s);
  job.begin_save(10);
  job.pass(99s);
  EXPECT_EQ(job.abandons, 0);
  job.pass(2s);
  EXPECT_EQ(job.abandons, 1);
}

TEST(Commit, RefusesDriftedReplicasForGood) {
  Job job;
  job.begin_save(10);
  job.write({0}, {{0, 2}});
  job.write({1, 2, 3});
  EXPECT_THAT(job.asked, ElementsAre(0, 1));
  job.from(0, to_master::ReplicaHashes{1, {"a", "b"}, {5, 6}});
  job.from(1, to_master::ReplicaHashes{1, {"a", "b"}, {5, 7}});
  job.master.abandoned(1, std::nullopt, job.now);
  job.collect();
  EXPECT_THAT(job.elected, IsEmpty());
  ASSERT_TRUE(job.failure);
  EXPECT_EQ(job.failure->code, ErrorCode::kMismatch);
  EXPECT_THAT(job.failure->message,
              HasSubstr("rank 0 (n0) and ranks 1-3 hold different values of 'b'."));
}

TEST(Commit, ComparesOnlyHoldersOfTheSameBoxesAndRefusesDriftThatNobodyExplains) {
  Job job({.timeouts = {.writer = 1s}});
  job.begin_save(10);
  job.write({0, 2}, {{0, 1}, {1, 8}});
  job.write({1, 3}, {{0, 1}, {2, 9}});
  job.from(0, to_master::PublishResult{1, 0, 100});
  job.begin_save(20);
  job.write({0, 2}, {{0, 1}, {1, 8}});
  job.write({1}, {{0, 1}, {2, 9}});
  job.write({3}, {{0, 1}, {2, 8}});
  job.pass(1500ms);
  job.master.abandoned(2, std::nullopt, job.now);
  job.collect();
  EXPECT_THAT(job.elected, ElementsAre(0));
  ASSERT_TRUE(job.failure);
  EXPECT_THAT(job.failure->message, HasSubstr("rank 3 (n3) and rank 1 hold different values"));
}

TEST(Commit, RefusesRanksThatSaveDifferentSteps) {
  Job job;
  job.from(0, to_master::SaveBegun{1, {10, "0123abcd", 1}});
  job.from(1, to_master::SaveBegun{1, {11, "0123abcd", 1}});
  ASSERT_TRUE(job.failure);
  EXPECT_THAT(job.failure->message, HasSubstr("rank 1 (n1) saves step 11"));
}

TEST(Saves, RetriesAndGivesUpOnlyAfterFailuresInARow) {
  Job job({.checkpoint = {.max_failures = 2}});
  job.fail_save(10);
  EXPECT_THAT(job.master.save_status()->error, HasSubstr("rank 2 (n2): disk full"));
  job.pass(29s);
  EXPECT_EQ(job.proposals, 0);
  job.pass(2s);
  EXPECT_EQ(job.proposals, 1);

  job.begin_save(20);
  job.write({0, 1, 2, 3});
  job.from(1, to_master::PublishResult{2, 1});
  job.fail_save(30);
  EXPECT_FALSE(job.failure);
  job.fail_save(40);
  ASSERT_TRUE(job.failure);
  EXPECT_THAT(job.failure->message, HasSubstr("2 failed saves in a row"));
}

TEST(Saves, SkipsOneDueByTimeWhileAnotherIsInFlight) {
  Job job({.checkpoint = {.every_time = 10s}});
  job.begin_save(10);
  job.pass(15s);
  EXPECT_EQ(job.proposals, 0);
  EXPECT_THAT(job.log, HasSubstr("skipped a save that was due by time"));
}

TEST(Failure, LetsASnapshotThatWasAlreadyTakenBePublished) {
  Job job;
  job.begin_save(10);
  job.from(3, to_master::Failure{{ErrorCode::kFailed, "oops"}});
  EXPECT_FALSE(job.closed);
  job.write({0, 1, 2, 3});
  job.from(0, to_master::PublishResult{1, 0});
  EXPECT_TRUE(job.closed);
  EXPECT_FALSE(job.verdicts.at(0).problem);
}

TEST(Blame, NamesAFrozenRankWithinTheTimeoutAndNotThoseWaitingForIt) {
  Job job;
  for (int rank = 0; rank < 4; ++rank) job.is(rank, Activity::kMeeting, 5);
  job.pass(1s);
  job.silent = {2};
  job.pass(55s);
  EXPECT_FALSE(job.failure);
  job.pass(5s);
  ASSERT_TRUE(job.failure);
  EXPECT_THAT(job.failure->culprits, ElementsAre(2));
  EXPECT_THAT(job.failure->message, HasSubstr("rank 2 (n2) froze; its last step was 7"));
}

TEST(Blame, FallsOnTheMasterWhenNoOtherHostAnswersIt) {
  Job job;
  job.silent = {1, 2, 3};
  for (const int rank : job.silent) job.master.observe_link(rank, false, false, job.now);
  job.pass(60s);
  ASSERT_TRUE(job.failure);
  EXPECT_THAT(job.failure->culprits, ElementsAre(0));
}

TEST(Blame, NamesTheRankThatNeverArrivesButNotOneThatIsSlow) {
  Job job;
  job.is(0, Activity::kWorking, 4);
  for (int rank = 1; rank < 4; ++rank) job.is(rank, Activity::kMeeting, 5);
  for (int lane = 0; lane < 3; ++lane) {
    job.pass(50s);
    job.is(0, Activity::kWorking, 4);
  }
  EXPECT_FALSE(job.failure);
  job.pass(60s);
  ASSERT_TRUE(job.failure);
  EXPECT_THAT(job.failure->message, HasSubstr("rank 0 (n0) is alive but never reached the sum"));
}

TEST(Blame, HoldsDeclaredWorkToItsOwnLimit) {
  Job job;
  job.is(1, Activity::kDeclared, 4, 200s);
  for (const int rank : {0, 2, 3}) job.is(rank, Activity::kMeeting, 5);
  job.pass(199s);
  EXPECT_FALSE(job.failure);
  job.pass(2s);
  ASSERT_TRUE(job.failure);
  EXPECT_THAT(job.failure->culprits, ElementsAre(1));
}

TEST(Blame, FallsOnNobodyWhenAllAreInTheCollective) {
  Job job;
  for (int rank = 0; rank < 4; ++rank) job.is(rank, Activity::kMeeting, 5);
  job.pass(60s);
  ASSERT_TRUE(job.failure);
  EXPECT_THAT(job.failure->culprits, IsEmpty());
}

TEST(Blame, SparesLongStepsLongSavesAndASuspendedJob) {
  Job job;
  job.pass(120s);
  for (int rank = 0; rank < 4; ++rank) job.is(rank, Activity::kWaiting, 5);
  job.pass(120s);
  job.now += 3h;
  job.master.tick(job.now);
  job.pass(1s);
  EXPECT_FALSE(job.failure);
}

TEST(Stop, ComesAheadOfTheTimeLimitByTwiceTheLongestSave) {
  Job job({.time_limit = 100s});
  job.begin_save(10);
  job.pass(10s);
  job.write({0, 1, 2, 3});
  job.from(0, to_master::PublishResult{1, 0});
  job.pass(69s);
  EXPECT_EQ(job.proposals, 0);
  job.pass(2s);
  EXPECT_EQ(job.proposals, 1);
}

TEST(Stop, IsDroppedOnceARankHasLeftItsLoop) {
  Job job;
  job.from(1, to_master::StopRequest{"got SIGUSR1"});
  for (int rank = 0; rank < 3; ++rank) job.from(rank, to_master::Promise{40});
  job.from(3, to_master::Promise{});
  EXPECT_FALSE(job.decisions.at(0).stop);
}

// Ranks run freely, and messages to them take any time.
TEST(Stop, LandsOnOneStepHoweverFarApartTheRanksAre) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    Job job;
    job.from(0, to_master::StopRequest{"asked"});
    struct Rank {
      StepGate gate;
      std::int64_t step = 0;
      int messages = 0;
      bool stopped = false;
    };
    std::array<Rank, Job::kRanks> ranks;
    for (int event = 0; event < 5000; ++event) {
      const auto index = random() % ranks.size();
      Rank& rank = ranks.at(index);
      const bool delivery = random() % 8 == 0;
      if (delivery && rank.messages == 0) {
        ++rank.messages;
        job.from(static_cast<int>(index), rank.gate.promise(rank.step, 1ms * (random() % 30)));
      } else if (delivery && rank.messages == 1 && !job.decisions.empty()) {
        ++rank.messages;
        rank.gate.decided(job.decisions[0]);
      } else if (!rank.stopped && !rank.gate.must_wait(rank.step + 1)) {
        rank.stopped = !rank.gate.pass(++rank.step).empty();
      }
    }
    for (const Rank& rank : ranks) {
      ASSERT_TRUE(rank.stopped) << "seed " << seed;
      ASSERT_EQ(rank.step, job.decisions[0].step) << "seed " << seed;
    }
  }
}

TEST(Messages, AreRefusedWhenCutShortOrExtended) {
  const std::string frame = encode(ToRank(to_rank::Elected{3, {10, "0123abcd", 1}, {"a", "bc"}}));
  EXPECT_THAT(std::get<to_rank::Elected>(*decode_to_rank(frame)).reports, ElementsAre("a", "bc"));
  for (std::size_t size = 0; size < frame.size(); ++size) {
    EXPECT_FALSE(decode_to_rank(frame.substr(0, size))) << size;
  }
  EXPECT_FALSE(decode_to_rank(frame + "x"));
}

void leave(Job& job, std::size_t rank, Progress::Loop loop) {
  for (int other = 0; other < Job::kRanks; ++other) job.is(other, Activity::kWorking, 4);
  if (loop == Progress::Loop::kFinished) job.is(static_cast<int>(rank), Activity::kMeeting, 5);
  job.progress.at(rank).loop = loop;
}

TEST(LeavingTheLoop, ARankThatFinishesWhereOthersGoOnIsNamedAtOnceAndItsSaveLands) {
  Job job;
  job.begin_save(5);
  leave(job, 2, Progress::Loop::kFinished);
  job.pass(1s);
  EXPECT_FALSE(job.failure);
  job.progress[0].step = 8;
  job.pass(200ms);
  ASSERT_TRUE(job.failure);
  EXPECT_THAT(job.failure->message, HasSubstr("rank 2 (n2) has finished at step 7, but rank 0"));
  EXPECT_THAT(job.failure->culprits, ElementsAre(2));
  EXPECT_FALSE(job.closed);
}

TEST(LeavingTheLoop, OnlyASaveThatTheFinishedRankNeverBeganCountsAsGoingOn) {
  for (const std::uint64_t meetings : {4U, 5U}) {
    Job job;
    leave(job, 2, Progress::Loop::kFinished);
    job.is(0, Activity::kWaiting, meetings);
    job.pass(1s);
    EXPECT_EQ(job.failure.has_value(), meetings == 5);
  }
}

TEST(LeavingTheLoop, ItIsNamedOnceTheOthersStandStillUnlessTheirWorkIsDeclared) {
  for (const auto loop : {Progress::Loop::kLeft, Progress::Loop::kFinished}) {
    Job job({.timeouts = {.rank = 10s}});
    leave(job, 2, loop);
    job.is(0, Activity::kDeclared, 4, 1h);
    job.pass(loop == Progress::Loop::kLeft ? 30s : 5s);
    EXPECT_FALSE(job.failure);
    job.is(0, Activity::kWorking, 4);
    job.pass(11s);
    ASSERT_TRUE(job.failure);
    EXPECT_THAT(job.failure->message, HasSubstr("Look on rank 2 for a break"));
  }
}

TEST(LeavingTheLoop, RanksThatHaveAllLeftMayTakeTheirTime) {
  Job job({.timeouts = {.rank = 10s}});
  for (Progress& progress : job.progress) progress.loop = Progress::Loop::kLeft;
  job.pass(30s);
  EXPECT_FALSE(job.failure);
}

}  // namespace
}  // namespace stepwell
