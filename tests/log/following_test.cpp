#include "storage/run/reading/following.h"

#include "storage/run/log/log_files.h"
#include "storage/run/retention/pin.h"
#include "tests/log/reader_fixture.h"

namespace stepwell::test {
namespace {

class FollowingTest : public ReaderFixture {
 protected:
  static std::int64_t step_of_next(Following& follower) {
    return follower.next().value().info().step;
  }

  static Steps drain(Following& follower) {
    Steps steps;
    while (const auto checkpoint = follower.next()) steps.push_back(checkpoint->info().step);
    return steps;
  }
};

TEST_F(FollowingTest, ANamedFollowerScoresEachOnceAcrossARestart) {
  Job& job = start_job({.last = 1});
  Steps scored;
  {
    Following follower(view("val"), {});
    for (std::int64_t step = 1; step <= 4; ++step) job.save(step);
    job.collect();
    follower.next()->report({});
    EXPECT_EQ(step_of_next(follower), 2);
    follower.next()->report({});
  }
  job.collect();
  job.finish();
  Following follower(view("val"), {});
  while (auto checkpoint = follower.next()) {
    job.collect();
    scored.push_back(static_cast<std::int64_t>(first_weight(*checkpoint)));
    checkpoint->report({{"accuracy", 0.5}});
  }
  EXPECT_THAT(scored, ElementsAre(2, 4));
  EXPECT_EQ(said("retired before"), 0);
}

TEST_F(FollowingTest, FollowersWithOneNameShareTheCheckpoints) {
  Job& job = start_job();
  for (std::int64_t step = 1; step <= 4; ++step) job.save(step);
  job.finish();
  Following one(view("val"), {});
  Following two(view("val"), {});
  Following other(view("test"), {});
  std::optional<Checkpoint> first = one.next();
  std::optional<Checkpoint> second = two.next();
  EXPECT_EQ(second->info().step, 2);
  EXPECT_THAT(drain(other), ElementsAre(1, 2, 3, 4));
  const CheckpointId taken = CheckpointId::parse(first->info().id).value();
  EXPECT_TRUE(throws(ErrorCode::kFailed, {"another evaluator named val"},
                     [&] { job.log.append(entry::Pin{"ab", taken, "", 1s, "val"}); }));
  second->report({});
  second.reset();
  two.next()->report({});
  two.next()->report({});

  // The first is given up unscored while its peer waits for it.
  clock->on_sleep = [&] { first.reset(); };
  EXPECT_THAT(drain(two), ElementsAre(1));
  EXPECT_EQ(said("to score step 1"), 1);
}

TEST_F(FollowingTest, APeersCheckpointIsTakenOverOnlyOnceItsPinStandsStill) {
  Job& job = start_job();
  const CheckpointId id = job.save(1);
  job.finish();
  job.log.append(entry::Pin{"ab", id, "far away", 10s, "val", {.host = "elsewhere", .pid = 1}});
  std::uint64_t beats = 0;
  clock->on_sleep = [&] {
    if (clock->elapsed() < 60s) beat_pin(*store, "ab", ++beats);
  };
  Following impatient(view("val"), {.timeout = 30s});
  EXPECT_FALSE(impatient.next());
  EXPECT_EQ(said("leaving step 1 to far away"), 1);

  Following follower(view("val"), {});
  EXPECT_EQ(step_of_next(follower), 1);
  EXPECT_THAT(clock->elapsed(), testing::AllOf(testing::Ge(70s), testing::Lt(75s)));
  EXPECT_THAT(read_state().pins, IsEmpty());
}

TEST_F(FollowingTest, ItRegistersAsSoonAsARunAppears) {
  Following follower(view("val"), {});
  Job* job = nullptr;
  clock->on_sleep = [&] {
    if (job != nullptr) {
      EXPECT_TRUE(read_state().registered.contains("val"));
      job->save(1);
    } else if (clock->elapsed() > 1s) {
      EXPECT_FALSE(std::filesystem::exists(location));
      job = &start_job();
    }
  };
  EXPECT_EQ(step_of_next(follower), 1);
  EXPECT_EQ(said("no run at " + location), 1);
}

TEST_F(FollowingTest, ANamelessFollowerHoldsItsNextOnesAndSaysWhatItMissed) {
  Job& job = start_job({.last = 1});
  for (std::int64_t step = 1; step <= 7; ++step) job.save(step);
  Following follower(view(), {});
  EXPECT_EQ(step_of_next(follower), 1);
  job.save(8);
  job.save(9);
  job.collect();
  job.finish();
  EXPECT_THAT(drain(follower), ElementsAre(2, 3, 4, 5, 9));
  EXPECT_EQ(said("retired before"), 2);
  EXPECT_THAT(read_state().pins, IsEmpty());
}

TEST_F(FollowingTest, AReadOnlyFollowerMovesOn) {
  Job& job = start_job({.last = 1});
  job.save(1);
  job.save(2);
  job.finish();
  Following follower(view(), {});
  reader_store->before = [&](const Call& call) {
    if (call.writes()) throw Error(ErrorCode::kDenied, "read-only");
    if (call.key.ends_with("manifest.json")) job.collect();
  };
  EXPECT_THAT(drain(follower), ElementsAre(2));
  EXPECT_EQ(said("without pins"), 1);
  EXPECT_EQ(said("1 checkpoint was retired before"), 1);
}

TEST_F(FollowingTest, LatestOnlySkipsTheBacklog) {
  Job& job = start_job({.last = 1});
  Following follower(view("glance"), {.latest_only = true});
  job.save(1);
  job.save(2);
  EXPECT_EQ(step_of_next(follower), 2);
  job.save(3);
  job.save(4);
  job.collect();
  job.finish();
  EXPECT_THAT(stored_steps(), ElementsAre(4));
  EXPECT_THAT(drain(follower), ElementsAre(4));
}

TEST_F(FollowingTest, PassedOverCheckpointsAreSkippedUntilAResumeBringsThemBack) {
  Job& job = start_job();
  const std::array ids{job.save(1), job.save(2), job.save(3)};
  job.log.append(entry::Resume{job.owner, ids[0]});
  job.finish();
  Following follower(view(), {});
  EXPECT_THAT(drain(follower), ElementsAre(1));
  Job& next = start_job();
  next.log.append(entry::Resume{next.owner, ids[2]});
  next.finish();
  EXPECT_THAT(drain(follower), ElementsAre(3));
}

TEST_F(FollowingTest, DamageSkipsACheckpointAndAFailedReadDoesNot) {
  Job& job = start_job();
  flip_bit(job.save(1).folder() + "/manifest.json");
  job.save(2);
  job.finish();
  Following follower(view(), {});
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {"manifest.json"}, [&] { return follower.next(); }));
  reader_store->before = [](const Call& call) {
    if (call.key.ends_with("manifest.json")) throw Error(ErrorCode::kTimeout, "slow");
  };
  EXPECT_TRUE(throws(ErrorCode::kTimeout, {}, [&] { return follower.next(); }));
  reader_store->before = nullptr;
  EXPECT_THAT(drain(follower), ElementsAre(2));
}

TEST_F(FollowingTest, ItWaitsForALiveOwnerCheaplyAndForASilentOneAnHour) {
  use_bucket();
  Job& job = start_job();
  Following follower(view(), {});
  reader_store->requests = 0;
  clock->on_sleep = [&] {
    ASSERT_LE(std::exchange(reader_store->requests, 0), 2);
    if (clock->elapsed() < 90min) job.beat({.training = true, .step = 3, .next_save_step = 9});
  };
  EXPECT_TRUE(
      throws(ErrorCode::kNotFound, {"60 min", "silent since"}, [&] { return follower.next(); }));
  EXPECT_GE(clock->elapsed(), 150min);
  EXPECT_LT(clock->elapsed(), 151min);
  EXPECT_THAT(said("first save is due at step 9"), testing::AllOf(testing::Gt(5), testing::Lt(20)));
  EXPECT_THAT(said("silent since"), testing::AllOf(testing::Gt(5), testing::Lt(20)));
}

TEST_F(FollowingTest, OnlyCompletionEndsIt) {
  use_bucket();
  Job& job = start_job();
  Following follower(view(), {.timeout = 10s});
  const auto next = [&] { return follower.next(); };
  clock->on_sleep = [&] { job.beat({.training = true}); };
  EXPECT_TRUE(throws(ErrorCode::kNotFound, {"training is at"}, next));
  job.finish(entry::Finish::Outcome::kStopped);
  EXPECT_TRUE(throws(ErrorCode::kNotFound, {"stopped"}, next));
  start_job().finish(entry::Finish::Outcome::kFailed, "out of memory");
  EXPECT_TRUE(throws(ErrorCode::kNotFound, {"out of memory"}, next));
  EXPECT_EQ(said("out of memory"), 1);
  start_job().finish();
  EXPECT_FALSE(next());

  Following forever(view(), {.forever = true});
  clock->on_sleep = [&] {
    if (clock->elapsed() > 70min) start_job().save(5);
  };
  EXPECT_EQ(step_of_next(forever), 5);
}

TEST_F(FollowingTest, ADamagedLogIsFollowedUpToTheDamage) {
  Job& job = start_job();
  job.save(1);
  job.save(2);
  Following follower(view("val"), {});
  flip_bit(entry_key(read_state().sequence));
  follower.next().value().report({{"accuracy", 0.5}});
  EXPECT_EQ(said("scores of val are not recorded"), 1);
  EXPECT_EQ(step_of_next(follower), 2);
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {"--salvage"}, [&] { return follower.next(); }));
  EXPECT_FALSE(follower.next());
}

TEST_F(FollowingTest, ItSaysWhyACompleteRunHasNothingForIt) {
  Job& job = start_job();
  job.save(1);
  job.finish();
  Following first(view("val"), {});
  first.next().value().report({});
  EXPECT_FALSE(first.next());
  EXPECT_EQ(said("nothing to read"), 0);
  EXPECT_FALSE(Following(view("val"), {}).next());
  EXPECT_EQ(said("'val' has scored it already"), 1);
}

TEST_F(FollowingTest, ARunThatIsDeletedOrReplacedIsSaidToBe) {
  start_job();
  Following follower(view(), {});
  std::filesystem::remove_all(location);
  EXPECT_TRUE(throws(ErrorCode::kNotFound, {"deleted", location}, [&] { return follower.next(); }));
  store = open_store(location, env);
  start_job().save(1);
  EXPECT_TRUE(throws(ErrorCode::kNotFound, {"replaced"}, [&] { return follower.next(); }));
  EXPECT_LT(clock->elapsed(), 1s);
}

TEST_F(FollowingTest, ThePublicFollowerCanBeInterrupted) {
  int polls = 0;
  Follower follower(location,
                    {.reader = {.interrupted = [&] { return ++polls > 2; }, .log = sink}});
  EXPECT_TRUE(throws(ErrorCode::kInterrupted, {}, [&] { return follower.next(); }));
}

}  // namespace
}  // namespace stepwell::test
