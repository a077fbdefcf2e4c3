// The ledger against faults of known length, through records as they are stored.
#include "tests/log/fixture.h"
#include "worker/curves/job_ledger.h"

namespace stepwell::test {
namespace {

using Cause = Ledger::Cause;
using JobEnd = RunHistory::Job::End;
using Seconds = std::map<std::string, double>;

// Plays rank 0 of one job after another. A step takes a second.
class Ledgers : public RunFixture {
 protected:
  void start(int ranks, std::int64_t step, Duration start_up = 0s, Duration restoring = 0s) {
    earlier_ = read_last_job_record(*store, list_jobs(*store));
    at_claim_ = latest_;
    name_ = {name_.number + 1, fmt::format("{:08x}", name_.number)};
    record_ = {
        .job = {"process 1 on n0", ranks, clock->unix_ms(), 0, step, step, JobEnd::kRunning}};
    began_ = clock->now();
    job.emplace(ranks, 60s, began_);
    clock->advance(start_up);
    job->begin_restoring(clock->now());
    clock->advance(restoring);
    job->begin_training(step, clock->now());
    record_.training_unix_ms = clock->unix_ms();
    latest_.step = step;
  }

  void train(int steps) {
    for (int i = 0; i < steps; ++i) {
      clock->advance(1s);
      job->observe({++record_.job.last_step}, clock->now());
    }
  }

  void save(Duration pause) {
    job->begin_pause(clock->now());
    job->save_begun(record_.job.last_step);
    clock->advance(pause);
    job->end_pause(clock->now());
    record_.time.lost_to_saves += pause;
    latest_ = {record_.job.last_step, clock->unix_ms()};
  }

  [[nodiscard]] RunStatus::Stall stall_of(Duration length, const std::string& host) const {
    return {clock->unix_ms() - (length / 1ms),
            length,
            record_.job.last_step,
            {"rank 1 hangs", {1}, {host}, {{1, {1}, {"read_a_batch, data.py:41"}}}}};
  }

  // The master notices it after 10 s.
  void stand_still(int seconds, const std::string& host) {
    for (Duration length = 1s; length <= seconds * 1s; length += 1s) {
      clock->advance(1s);
      JobLedger::Tick tick{record_.job.last_step};
      if (length >= 10s) tick.stall = stall_of(length, host);
      job->observe(tick, clock->now());
    }
  }

  void go_on() { job->observe({record_.job.last_step}, clock->now()); }

  void slow_down(const std::string& host, Duration lost, Duration span) {
    job->observe({.step = record_.job.last_step,
                  .slowness = SlowRanks::Verdict{{{host, {1}, false, 2}}, lost, span}},
                 clock->now());
  }

  // kRunning for a kill.
  void end(JobEnd how, Duration wait = 0s) {
    JobRecord record = record_;
    record.job.end = how;
    record.loading = loading;
    record.job.last_seen_unix_ms = clock->unix_ms();
    record.time.total = clock->now() - began_;
    job->describe(clock->now(), record);
    if (earlier_) inherit(record, *earlier_, at_claim_);
    write_job_record(*store, name_, record);
    clock->advance(wait);
  }

  // As the last release would have written it.
  void strip_ledger() {
    Json record = Json::parse(*store->read(name_.key(), kMaxJobRecordBytes));
    for (const char* key : {"ledger", "blamed", "slow", "stalls"}) record.erase(key);
    store->put(name_.key(), record.dump());
  }

  JobRecord stored() { return *read_last_job_record(*store, list_jobs(*store)); }
  RunStatus::Costs costs() { return costs_of(stored().ledger); }

  Seconds seconds() {
    Seconds all;
    for (const auto& cause : costs().causes) {
      if (cause.time > 0s) all[cause.name] = to_seconds(cause.time);
    }
    return all;
  }

  [[nodiscard]] std::int64_t saved_step() const { return latest_.step; }

  std::optional<JobLedger> job;
  Duration loading{0};

 private:
  std::optional<JobRecord> earlier_;
  JobName name_;
  JobRecord record_;
  Instant began_;
  LatestSave latest_;
  LatestSave at_claim_;
};

TEST_F(Ledgers, EveryFaultComesOutAtItsLength) {
  start(4, 0, 7s);
  train(100);
  slow_down("slow", 20s, 40s);
  save(3s);
  train(10);
  stand_still(45, "hung");
  go_on();
  train(20);
  job->fail({"broken"}, std::nullopt, clock->now());
  end(JobEnd::kFailed, 50s);
  start(2, 100, 5s, 11s);
  train(60);
  save(2s);
  end(JobEnd::kStopped, 1000s);
  start(8, 160, 1s, 1s);
  train(40);
  end(JobEnd::kCompleted);

  EXPECT_EQ(seconds(), (Seconds{{"training", 180},
                                {"start_up", 13},
                                {"restoring", 12},
                                {"save_pauses", 5},
                                {"steps_redone", 30},
                                {"stalls", 45},
                                {"slow_ranks", 20},
                                {"between_jobs", 1050}}));
  const RunStatus::Costs all = costs();
  EXPECT_EQ(all.total, clock->elapsed());
  EXPECT_EQ(stored().time.total, all.total - 1000s);
  EXPECT_DOUBLE_EQ(all.useful_share, 180.0 / 1355);
  EXPECT_NEAR(all.rank_hours_lost * 3600, (4 * (7 + 20 + 3 + 45 + 30 + 50)) + (2 * 18) + (8 * 2),
              0.01);
  ASSERT_EQ(all.hosts.size(), 3U);
  const auto facts = [&](std::size_t i) {
    const auto& host = all.hosts[i];
    return fmt::format("{} {} {} {} {}", host.name, to_seconds(host.time), host.failures,
                       host.stalls, to_seconds(host.slow));
  };
  EXPECT_EQ(facts(0), "broken 96 1 0 0");
  EXPECT_EQ(facts(1), "hung 45 0 1 0");
  EXPECT_EQ(facts(2), "slow 20 0 0 20");
  EXPECT_EQ(stored().stalls.at(0).found.stacks.at(0).lines.at(0), "read_a_batch, data.py:41");
}

TEST_F(Ledgers, AJobKilledInAStallHasLostThatTimeToTheStall) {
  start(2, 0);
  train(8);
  save(0s);
  train(2);
  stand_still(90, "hung");
  end(JobEnd::kRunning, 4s);
  EXPECT_EQ(seconds(), (Seconds{{"training", 10}, {"stalls", 90}}));
  start(2, 8);
  end(JobEnd::kCompleted);
  EXPECT_EQ(seconds(),
            (Seconds{{"training", 8}, {"steps_redone", 2}, {"stalls", 90}, {"between_jobs", 4}}));
  EXPECT_EQ(costs().hosts.at(0).time, 96s);
}

TEST_F(Ledgers, AStallInASavePauseCountsOnceAndAPauseCountsWhileItLasts) {
  start(2, 0);
  train(5);
  clock->advance(2s);
  job->begin_pause(clock->now());
  clock->advance(8s);
  end(JobEnd::kRunning);
  EXPECT_EQ(seconds(), (Seconds{{"training", 7}, {"save_pauses", 8}}));
  job->observe({.step = 5, .stall = stall_of(10s, "hung")}, clock->now());
  clock->advance(20s);
  end(JobEnd::kRunning);
  EXPECT_EQ(seconds(), (Seconds{{"training", 5}, {"stalls", 30}}));
}

TEST_F(Ledgers, AStallDoesNotReachBackIntoASavePauseThatHasEnded) {
  start(2, 0);
  train(50);
  save(30s);
  clock->advance(10s);
  job->observe({.step = 50, .stall = stall_of(40s, "hung")}, clock->now());
  end(JobEnd::kFailed);
  EXPECT_EQ(seconds(), (Seconds{{"training", 50}, {"save_pauses", 30}, {"stalls", 10}}));
  EXPECT_EQ(costs().hosts.at(0).time, 10s);
}

TEST_F(Ledgers, AProcessThatWasStartedForARestartLoadsAsPartOfItsStartUp) {
  start(2, 0);
  end(JobEnd::kFailed, 50s);
  start(2, 0, 1s);
  loading = 20s;
  end(JobEnd::kCompleted);
  EXPECT_EQ(seconds(), (Seconds{{"start_up", 21}, {"between_jobs", 30}}));
  loading = 1h;
  end(JobEnd::kCompleted);
  EXPECT_EQ(seconds(), (Seconds{{"start_up", 1}, {"between_jobs", 50}}));
}

TEST_F(Ledgers, SuspensionAndTheWaitForASilentRankAreStalls) {
  start(2, 0);
  train(5);
  clock->advance(300s);
  go_on();
  train(5);
  clock->advance(54s);
  job->fail({"frozen"}, stall_of(54s, "frozen"), clock->now());
  end(JobEnd::kFailed);
  EXPECT_EQ(seconds(), (Seconds{{"training", 10}, {"stalls", 354}}));
  EXPECT_EQ(costs().hosts.at(0).time, 54s);
}

TEST_F(Ledgers, ARollbackUndoesTheTrainingOfEarlierJobsAtTheirOwnSize) {
  start(8, 0);
  for (int i = 0; i < 1000; ++i) {
    train(1);
    save(0s);
  }
  end(JobEnd::kStopped);
  start(2, 1000);
  train(50);
  end(JobEnd::kCompleted);
  EXPECT_LE(stored().ledger.marks.size(), 128U);
  start(1, 333);
  end(JobEnd::kCompleted);
  EXPECT_EQ(seconds(), (Seconds{{"training", 333}, {"steps_redone", 717}}));
  EXPECT_NEAR(costs().rank_hours_lost * 3600, (8 * 667) + (2 * 50), 0.01);
  EXPECT_EQ(costs().failures, 0);
}

TEST_F(Ledgers, RecordsWithNoLedgerGiveWhatTheyCan) {
  start(4, 0, 7s);
  train(100);
  save(3s);
  train(10);
  stand_still(40, "hung");
  end(JobEnd::kRunning, 50s);
  strip_ledger();
  start(4, 100, 5s, 11s);
  train(60);
  save(2s);
  end(JobEnd::kStopped, 1000s);
  strip_ledger();
  Seconds expected{{"training", 160},
                   {"start_up", 23},
                   {"save_pauses", 5},
                   {"steps_redone", 50},
                   {"between_jobs", 1050}};
  start(4, 160);
  end(JobEnd::kStopped);
  EXPECT_EQ(seconds(), expected);

  // And after one that has a ledger.
  start(4, 160);
  train(9);
  end(JobEnd::kCompleted);
  strip_ledger();
  expected["training"] += 9;
  EXPECT_EQ(seconds(), expected);
}

TEST_F(Ledgers, AnyHistoryAddsUpToTheTimeThatHasPassed) {
  std::mt19937 random(13);
  const auto some = [&](unsigned most) { return static_cast<int>(random() % most); };
  use_bucket();
  for (int jobs = 1; jobs <= 60; ++jobs) {
    SCOPED_TRACE(jobs);
    start(1 + some(9), some(4) == 0 ? saved_step() / 2 : saved_step(), some(9) * 1s, some(9) * 1s);
    for (int events = some(12); events > 0; --events) {
      train(some(20));
      if (some(2) == 0) save(some(5) * 1s);
      if (some(4) == 0) slow_down("slow", some(9) * 1s, some(30) * 1s);
      if (some(4) == 0) stand_still(some(30), "hung");
    }
    end(static_cast<JobEnd>(some(4)));
    if (some(5) == 0) strip_ledger();
    ASSERT_NEAR(to_seconds(costs().total), to_seconds(clock->elapsed()), 0.01 * jobs);
    clock->advance(some(100) * 1s);
  }
}

TEST_F(Ledgers, ARecordStaysReadableWhateverTheStacks) {
  const RunStatus::Stack stack{5000, std::vector<int>(5000), {500, std::string(900, 'x')}};
  JobRecord record{.job = {.process = "process 1 on n0", .end = JobEnd::kRunning}};
  for (int step = 1; step <= 8; ++step)
    record.stalls.push_back({0, 1s, step, {"", {}, {}, {40, stack}}});
  write_job_record(*store, {1, "0000abcd"}, record);
  EXPECT_EQ(stored().stalls.back().step, 8);
  EXPECT_EQ(stored().stalls.back().found.stacks.at(15).count, 5000);
}

TEST(SaveAdvice, FollowsDalyOnceThereIsEnoughToGoOn) {
  Ledger ledger{.failures = 1, .saves = 10, .pausing = 100s};
  ledger[Cause::kTraining].time = 100'000s;
  ledger[Cause::kBetweenJobs].time = 900'000s;
  EXPECT_EQ(costs_of(ledger).save_interval, std::nullopt);
  EXPECT_THAT(costs_of(ledger).save_advice, HasSubstr("too little to go on"));

  // Young's is sqrt(2 * 10 s * 50,000 s) = 1,000 s.
  ledger.failures = 2;
  EXPECT_NEAR(to_seconds(*costs_of(ledger).save_interval), 993.3, 0.1);
  ledger.in_flight = 20'000s;
  EXPECT_EQ(costs_of(ledger).save_interval, Duration(2000s));
}

}  // namespace
}  // namespace stepwell::test
