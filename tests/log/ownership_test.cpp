#include <sys/wait.h>
#include <unistd.h>

#include <future>
#include <latch>

#include "tests/log/fixture.h"

namespace stepwell::test {
namespace {

using OwnershipTest = RunFixture;

TEST_F(OwnershipTest, AClaimWritesTheFirstHeartbeat) {
  Job& job = start_job();
  EXPECT_EQ(read_state().claim->beat_interval, 250ms);
  EXPECT_TRUE(sees_heartbeat(*store, env, job.owner));
  EXPECT_FALSE(sees_heartbeat(*store, env, "00000000"));
  job.beat({.step = 7, .next_save_in = 90s, .save_error = std::string(kMiB, '\x01')});
  EXPECT_EQ(read_heartbeat(*store, job.owner)->next_save_in, 90s);
  store->put(heartbeat_key(job.owner), R"({"counter":3,"st)");
  EXPECT_FALSE(read_heartbeat(*store, job.owner));
  EXPECT_GE(beat_interval(MemoryStore(), 1s), 1s);
}

TEST_F(OwnershipTest, ALiveOwnerIsNamedBeforeIdentityIsCompared) {
  Job& owner = start_job();
  owner.save(1);
  clock->on_sleep = [&] { owner.beat(); };
  Job& second = new_job();
  second.request.claim.identity = {{"seed", "2"}};
  EXPECT_TRUE(throws(ErrorCode::kNotOwner, {"process 4711 on node07", "--takeover"},
                     [&] { second.start(); }));
  EXPECT_LT(clock->elapsed(), 1s);
  EXPECT_EQ(read_state().sequence, 2);
}

TEST_F(OwnershipTest, ASilentOwnerIsReplacedAfterTheTimeoutAndFenced) {
  Job& zombie = start_job({.last = 1});
  const CheckpointId first = zombie.save(1);
  zombie.save(2);
  new_job().start();
  EXPECT_GE(clock->elapsed(), 30s);
  EXPECT_LT(clock->elapsed(), 31s);
  EXPECT_EQ(said("watching its heartbeat"), 1);

  const auto fenced = [&](const std::function<void()>& action) {
    return throws(ErrorCode::kNotOwner, {"replaced", "node07"}, action);
  };
  EXPECT_TRUE(fenced([&] { zombie.save(3); }));
  EXPECT_TRUE(fenced([&] { (void)abandon_checkpoint(zombie.log, {{3, zombie.owner, 1}}); }));
  EXPECT_TRUE(fenced([&] { zombie.log.append(entry::Resume{zombie.owner, first}); }));
  EXPECT_TRUE(fenced([&] { zombie.log.append(entry::Retire{zombie.owner, {first}}); }));
  EXPECT_TRUE(fenced([&] { zombie.collect(); }));
  EXPECT_TRUE(fenced([&] { zombie.finish(); }));
  EXPECT_EQ(read_state().sequence, 4);
}

TEST_F(OwnershipTest, AnImpatientJobStillWaitsThreeBeats) {
  start_job();
  Job& second = new_job();
  second.request.claim.owner_timeout = 1ms;
  second.start();
  EXPECT_GE(clock->elapsed(), 750ms);
}

TEST_F(OwnershipTest, AHeartbeatThatACacheHidesIsWaitedFor) {
  Job& owner = start_job();
  clock->on_sleep = [&] { owner.beat(); };
  Job& second = new_job();
  second.store->lag = 60s;
  second.store->looks_absent = [&](std::string_view key) {
    return key == heartbeat_key(owner.owner) && clock->elapsed() < 55s;
  };
  EXPECT_TRUE(throws(ErrorCode::kNotOwner, {}, [&] { second.start(); }));
}

TEST_F(OwnershipTest, AHeartbeatThatACacheHoldsStillIsWaitedFor) {
  Job& owner = start_job();
  clock->on_sleep = [&] {
    if (clock->elapsed() > 60s) owner.beat();
  };
  Job& second = new_job();
  second.store->lag_of_changes = 65s;
  EXPECT_TRUE(throws(ErrorCode::kNotOwner, {}, [&] { second.start(); }));
}

TEST_F(OwnershipTest, ANewerClaimEndsTheWait) {
  start_job();
  clock->on_sleep = [&] { start_job(); };
  EXPECT_TRUE(throws(ErrorCode::kNotOwner, {}, [&] { new_job().start(); }));
  EXPECT_EQ(read_state().sequence, 2);
}

TEST_F(OwnershipTest, AnOwnerKnownToBeGoneIsReplacedAtOnce) {
  const auto waits = [&](const entry::Process& process) {
    Job& job = new_job();
    job.request.claim.process = process;
    job.request.has_ended = [](const entry::Process& other) { return other.pid == 1; };
    const Instant began = clock->now();
    job.start();
    return clock->now() > began;
  };
  start_job().finish(entry::Finish::Outcome::kFailed);
  EXPECT_FALSE(waits({"a", "boot", "ns", 1}));
  EXPECT_FALSE(waits({"a", "boot", "ns", 2}));
  EXPECT_TRUE(waits({"a", "boot", "ns", 1}));
  EXPECT_TRUE(waits({"a", "boot", "container", 1}));
  EXPECT_TRUE(waits({.host = "b", .slurm_cluster = "x", .slurm_job = "9"}));
  EXPECT_FALSE(waits({.host = "c", .slurm_cluster = "x", .slurm_job = "9", .slurm_restarts = 1}));
  EXPECT_TRUE(waits({.host = "c", .slurm_cluster = "x", .slurm_job = "9", .slurm_restarts = 1}));
  EXPECT_TRUE(waits({.host = "c", .slurm_cluster = "y", .slurm_job = "9", .slurm_restarts = 2}));
}

TEST(ProcessTest, TellsLiveFromZombieGoneAndReused) {
  entry::Process process = this_process();
  ASSERT_TRUE(is_neighbour(process, process));
  EXPECT_FALSE(process_has_ended(process));
  ++process.start_ticks;
  EXPECT_TRUE(process_has_ended(process));

  const pid_t child = fork();
  if (child == 0) _exit(0);
  siginfo_t ended{};
  ASSERT_EQ(waitid(P_PID, child, &ended, WEXITED | WNOWAIT), 0);
  EXPECT_TRUE(process_has_ended({.pid = child}));
  ASSERT_EQ(waitpid(child, nullptr, 0), child);
  EXPECT_TRUE(process_has_ended({.pid = child}));
}

TEST_F(OwnershipTest, OfAHundredJobsAtOnceOneWins) {
  constexpr int kJobs = 100;
  std::latch ready(kJobs);
  std::atomic<int> losers = 0;
  std::vector<std::future<bool>> results;
  results.reserve(kJobs);
  for (int i = 0; i < kJobs; ++i) {
    results.push_back(std::async(std::launch::async, [&] {
      Job job(store, Env::system(sink));
      job.request.claim.owner_timeout = 5min;
      ready.arrive_and_wait();
      if (throws(ErrorCode::kNotOwner, {"node07"}, [&] { job.start(); })) {
        ++losers;
        return false;
      }
      for (const Instant end = job.env.clock->now() + 1min;
           losers < kJobs - 1 && job.env.clock->now() < end; job.env.clock->sleep(20ms)) {
        job.beat();
      }
      return true;
    }));
  }
  int winners = 0;
  for (std::future<bool>& result : results) winners += static_cast<int>(result.get());
  EXPECT_EQ(winners, 1);
  EXPECT_EQ(read_state().sequence, 1);
}

TEST_F(OwnershipTest, AnotherIdentityIsRefusedOnceSomethingIsPublished) {
  const auto start = [&](const Settings& identity, bool allow_change = false) -> Job& {
    Job& job = new_job();
    job.request.takeover = true;
    job.request.allow_change = allow_change;
    job.request.claim.identity = identity;
    job.start();
    return job;
  };
  start({{"lr", "0.5"}});
  start({{"lr", "0.1"}, {"data", "caf\xe9"}}).save(1);
  start({{"lr", "0.1"}, {"data", "caf\xe9"}});
  EXPECT_TRUE(throws(ErrorCode::kMismatch,
                     {"lr is 0.1 in the run, but 0.2 in this job", "but not set", "--allow-change"},
                     [&] { start({{"lr", "0.2"}}); }));
  EXPECT_EQ(read_state().sequence, 4);
  start({{"lr", "0.2"}}, true);
  EXPECT_EQ(said("going on with a change"), 1);
}

TEST_F(OwnershipTest, ARequeuedJobDoesNotStartFromScratch) {
  Job& job = new_job();
  job.request.claim.process.slurm_restarts = 1;
  EXPECT_TRUE(throws(ErrorCode::kNotFound, {"requeued", location}, [&] { job.start(); }));
  EXPECT_FALSE(std::filesystem::exists(location));
}

TEST_F(OwnershipTest, CheckpointsWithNoLogAreDamage) {
  store->put("steps/notes/a.txt", "mine");
  start_job().save(1);
  std::filesystem::remove_all(location + "/log");
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {"log is missing", "--salvage"}, [&] { start_job(); }));
}

TEST_F(OwnershipTest, AJobStartsOnAFullDisk) {
  start_job().finish();
  Job& job = new_job();
  job.store->before = [&](const Call& call) {
    const bool no_room = store->size("live/reserve") || call.content.size() >= kMiB;
    if (!call.content.empty() && no_room) throw Error(ErrorCode::kNoSpace, "full");
  };
  job.start();
  EXPECT_EQ(read_state().claim->owner, job.owner);
}

}  // namespace
}  // namespace stepwell::test
