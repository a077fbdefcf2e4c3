#include <random>

#include "tests/coordinator/scripted_job.h"

namespace stepwell {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using Inspection = to_master::Inspection;

Inspection::Counter done_with(std::string group, std::int64_t begun) {
  return {std::move(group), begun, 10min};
}

Inspection::Counter inside(std::string group, std::int64_t number, std::string operation = "sum") {
  return {std::move(group), number, 10min, number, std::move(operation)};
}

Inspection waiting(std::vector<Inspection::Counter> counters) {
  return {0, "sum", std::move(counters), "`backward`", "backward\ntrain\n"};
}

Inspection hung(std::vector<Inspection::Counter> counters = {}) {
  return {0, "", std::move(counters), "`read`, data.py:41", "read\ntrain\n"};
}

void hang_rank_2(ScriptedJob& job) {
  for (const int rank : {0, 1, 3}) job.sights[rank] = waiting({inside("0", 8)});
  job.sights[2] = hung({done_with("0", 7)});
}

Diagnosis diagnose(const std::vector<std::optional<Inspection>>& answers) {
  const Roster roster{std::vector<std::string>(answers.size(), "n")};
  Survey survey(roster.size());
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (const auto& answer = answers[static_cast<std::size_t>(rank)]) survey.add(rank, *answer, 7);
  }
  return survey.diagnose(roster);
}

TEST(Stalls, AreNoticedAfterTheRankTimeoutAndClear) {
  ScriptedJob job;
  job.step(1s);
  hang_rank_2(job);
  job.pass(59s);
  EXPECT_FALSE(job.master.stall());
  EXPECT_THAT(job.log, IsEmpty());
  job.pass(2s);
  EXPECT_EQ(job.master.stall().value().length, 61s);
  EXPECT_THAT(job.master.stall()->diagnosis.culprits, ElementsAre(2));
  EXPECT_THAT(job.log, HasSubstr("ranks 0-1, 3 wait in sum for rank 2 (n2); rank 2 is in `read`"));
  job.pass(8min);
  job.step(1s);
  EXPECT_FALSE(job.master.stall() || job.failure);
}

TEST(Stalls, TakeTenUsualSteps) {
  ScriptedJob job;
  for (const Duration took : {20s, 20s, 1s}) job.step(took);
  job.pass(199s);
  EXPECT_FALSE(job.master.stall());
  job.pass(2s);
  EXPECT_TRUE(job.master.stall());
}

TEST(Stalls, AreJudgedByBatchesWhereAStepIsAnEpoch) {
  ScriptedJob job({.timeouts = {.step = 90s}});
  job.pace.recent_batch = 1s;
  for (int batch = 1; batch <= 400; ++batch) {
    ++job.pace.batches;
    batch == 200 ? job.step(1s) : job.pass(1s);
    job.pace.recent_step = 200s;
  }
  EXPECT_THAT(job.log, IsEmpty());
  job.pass(60s);
  EXPECT_TRUE(job.master.stall());
}

TEST(Stalls, LeaveOutDeclaredWorkAndSlowSaves) {
  ScriptedJob job({.timeouts = {.step = 90s}});
  job.is(0, Activity::kDeclared, 0, 1h);
  job.pass(5min);
  for (int rank = 0; rank < 4; ++rank) job.is(rank, Activity::kWaiting, 1);
  job.pass(5min);
  for (int rank = 0; rank < 4; ++rank) job.is(rank, Activity::kWorking, 1);
  job.pass(59s);
  EXPECT_FALSE(job.master.stall() || job.failure);
}

TEST(Stalls, EndAtTheStepTimeout) {
  ScriptedJob job({.timeouts = {.step = 90s}});
  job.step(1s);
  hang_rank_2(job);
  job.pass(89s);
  EXPECT_FALSE(job.failure);
  job.pass(2s);
  EXPECT_THAT(job.failure.value().culprits, ElementsAre(2));
  EXPECT_EQ(job.failure->code, ErrorCode::kRankFailed);
  EXPECT_THAT(job.master.stall().value().diagnosis.stacks.at(0).lines,
              ElementsAre("read", "train"));
}

TEST(Stalls, EndByDefaultJustAheadOfTheFrameworkEvenIfItsTimeoutIsShort) {
  for (const Duration timeout : std::initializer_list<Duration>{20s, 10min}) {
    ScriptedJob job;
    job.step(1s);
    hang_rank_2(job);
    job.sights[0].counters[0].timeout = timeout;
    job.pass(timeout - 4s);
    EXPECT_FALSE(job.failure);
    job.pass(2s);
    EXPECT_THAT(job.failure.value().culprits, ElementsAre(2));
  }
}

TEST(Stalls, NeverEndAJobWhoseFrameworkHasNoTimeout) {
  ScriptedJob job;
  for (const int rank : {0, 1, 3}) job.sights[rank] = waiting({});
  job.sights[2] = hung();
  job.pass(1h);
  EXPECT_TRUE(job.master.stall());
  EXPECT_FALSE(job.failure);
}

TEST(Stalls, UnevenStepsAndALongFirstOneEndNothing) {
  std::mt19937 random(13);
  ScriptedJob job;
  hang_rank_2(job);
  job.step(9min);
  for (int step = 0; step < 40; ++step)
    job.step(random() % 8 == 0 ? 5min : 1s * (1 + random() % 9));
  EXPECT_FALSE(job.failure);
}

TEST(Stalls, ARankThatTimesOutInItsFrameworkIsNotBlamed) {
  ScriptedJob job;
  hang_rank_2(job);
  job.pass(10s);
  job.from(1, to_master::Failure{{ErrorCode::kFailed, "rank 1 failed: Timed out in recv", {1}}});
  EXPECT_THAT(job.failure.value().culprits, ElementsAre(2));
}

TEST(Stalls, AWaitThatNoCounterShowsHasStacksBeforeItTimesOut) {
  ScriptedJob job;
  for (const int rank : {0, 1, 3}) job.sights[rank] = waiting({});
  job.sights[2] = hung();
  job.pass(10s);
  job.from(1, to_master::Failure{{ErrorCode::kFailed, "rank 1 failed: Timed out in recv", {1}}});
  EXPECT_THAT(job.failure.value().message, HasSubstr("data.py:41"));
}

TEST(Stalls, AnOverdueSaveSparesRanksThatWaitInTheirOwnCollective) {
  ScriptedJob job;
  hang_rank_2(job);
  job.is(0, Activity::kWaiting, 1);
  job.pass(60s);
  EXPECT_THAT(job.failure.value().culprits, ElementsAre(2));
  EXPECT_THAT(job.failure->message, HasSubstr("rank 2 (n2) is alive but never reached"));
  EXPECT_THAT(job.failure->message, HasSubstr("data.py:41"));
}

TEST(Stalls, AnOverdueSaveHasStacksWhateverItsTimeout) {
  for (Duration timeout = 6s; timeout < 20s; timeout += 1s) {
    ScriptedJob job({.timeouts = {.rank = timeout}});
    job.step(1s);
    hang_rank_2(job);
    job.is(0, Activity::kWaiting, 1);
    job.pass(timeout + 1s);
    EXPECT_THAT(job.failure.value().message, HasSubstr("data.py:41"));
  }
}

TEST(Stalls, AStopSaysWhomItWaitsForWhicheverComesFirst) {
  for (const Duration before : {1s, 70s}) {
    ScriptedJob job;
    hang_rank_2(job);
    job.pass(before);
    job.from(0, to_master::StopRequest{"got SIGTERM"});
    job.pass(71s - before);
    EXPECT_THAT(job.log, HasSubstr("the stop waits for rank 2 (n2)"));
  }
}

TEST(Stalls, StacksComeOnRequestWithoutTheRanksThatDoNotAnswer) {
  ScriptedJob job;
  job.sights[0] = hung();
  job.master.inspect(job.now);
  for (int step = 0; step < 5; ++step) job.step(1s);
  EXPECT_THAT(job.inspected.value().summary, HasSubstr("ranks 1-3 do not answer"));
  EXPECT_THAT(job.log, IsEmpty());
}

TEST(Diagnosis, ReadsTheSameAtAThousandRanks) {
  std::vector<std::optional<Inspection>> answers(1000, waiting({inside("0", 8)}));
  answers[517] = hung({done_with("0", 7)});
  const Diagnosis diagnosis = diagnose(answers);
  EXPECT_EQ(diagnosis.summary,
            "999 ranks wait in sum for rank 517 (n); rank 517 is in `read`, data.py:41; 999 ranks "
            "are in `backward`");
  EXPECT_EQ(diagnosis.stacks.size(), 2);
}

TEST(Diagnosis, FollowsAChainOfGroupsToItsEnd) {
  // Rank 0 waits for rank 1, which waits for rank 2. Nobody waits for rank 3.
  const Diagnosis diagnosis =
      diagnose({waiting({inside("a", 5)}), waiting({inside("b", 3), done_with("a", 4)}),
                hung({done_with("b", 2)}), hung({done_with("c", 9)})});
  EXPECT_THAT(diagnosis.culprits, ElementsAre(2));
}

TEST(Diagnosis, TellsTheNetworkFromCallsThatDoNotMatch) {
  const auto verdict = [](Inspection first, Inspection second) {
    const Diagnosis diagnosis = diagnose({std::move(first), std::move(second)});
    EXPECT_THAT(diagnosis.culprits, IsEmpty());
    return diagnosis.summary;
  };
  EXPECT_THAT(verdict(waiting({inside("0", 5)}), waiting({inside("0", 5)})), HasSubstr("network"));
  EXPECT_THAT(verdict(waiting({inside("0", 5)}), waiting({inside("0", 5, "barrier")})),
              Not(HasSubstr("network")));
  EXPECT_THAT(verdict(waiting({inside("0", 5), done_with("1", 1)}),
                      waiting({inside("1", 2), done_with("0", 4)})),
              HasSubstr("do not match"));
}

TEST(Diagnosis, BlamesOnlyARankThatIsSeenNotToWaitWhileOthersDo) {
  EXPECT_THAT(diagnose({hung(), hung(), std::nullopt}).culprits, IsEmpty());
  EXPECT_THAT(diagnose({waiting({}), std::nullopt}).culprits, IsEmpty());
}

}  // namespace
}  // namespace stepwell
