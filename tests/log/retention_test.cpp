#include <cmath>

#include "storage/run/log/log_files.h"
#include "storage/run/retention/pin.h"
#include "tests/log/fixture.h"

namespace stepwell::test {
namespace {

class RetentionTest : public RunFixture {
 protected:
  Collection gc(const CollectOptions& options = {}) {
    RunLog log(store, env);
    return Collector(store, log, env, "").collect(options).done;
  }

  static std::vector<CheckpointId> save_steps(Job& job, std::int64_t first, std::int64_t last) {
    std::vector<CheckpointId> ids;
    for (std::int64_t step = first; step <= last; ++step) ids.push_back(job.save(step));
    return ids;
  }
};

TEST_F(RetentionTest, KeepsTheLastTheMilestonesAndTheBest) {
  Job& job = start_job({.last = 2, .every = 4, .best = Best{"loss", Best::Mode::kMin}});
  std::int64_t step = 0;
  for (const double loss : {std::nan(""), 0.5, 0.2, 0.9, 0.2, std::nan(""), 0.7, 0.8, 0.9, 0.9}) {
    job.save(++step, {{"loss", loss}});
    EXPECT_FALSE(job.collect().pending);
  }
  EXPECT_THAT(live_steps(), ElementsAre(3, 4, 8, 9, 10));
  EXPECT_EQ(stored_steps(), live_steps());
  job.store->requests = 0;
  job.collect();
  EXPECT_EQ(job.store->requests, 1);
}

TEST_F(RetentionTest, ACheckpointPublishedDuringARoundIsPlannedForInTheNext) {
  Job& job = start_job({.last = 1});
  const CheckpointId second = save_steps(job, 1, 2)[1];
  std::optional<entry::Publish> third = job.write(3);
  job.store->before = [&](const Call& call) {
    if (!third || !call.key.starts_with(second.folder())) return;
    RunLog(store, env).append(*std::exchange(third, std::nullopt));
  };
  EXPECT_TRUE(job.collect().pending);
  EXPECT_FALSE(job.collect().pending);
  EXPECT_THAT(live_steps(), ElementsAre(3));
}

TEST_F(RetentionTest, MilestonesNeedNoSaveOnTheirVeryStep) {
  Job& job = start_job({.last = 1, .every = 500});
  for (const std::int64_t step : {211, 422, 633, 844, 1000, 1055, 2321, 2400, 2499}) {
    job.save(step);
    job.collect();
  }
  EXPECT_THAT(stored_steps(), ElementsAre(633, 1000, 2321, 2499));
}

TEST_F(RetentionTest, ItSaysOnceThatBestHasNoScoreToGoBy) {
  Job& job = start_job({.last = 1, .best = Best{"acuracy"}});
  for (std::int64_t step = 1; step <= 3; ++step) {
    job.save(step, {{"accuracy", 0.5}});
    job.collect();
    EXPECT_EQ(said("none has a score for 'acuracy' (their metrics: accuracy)"), step > 1 ? 1 : 0);
  }
  Job& mended = start_job({.last = 1, .best = Best{"accuracy"}});
  save_steps(mended, 4, 5);
  EXPECT_THAT(mended.collect().done.retired, Not(IsEmpty()));
  EXPECT_EQ(said("keep.best"), 1);
}

TEST_F(RetentionTest, BestCanListenToOneEvaluator) {
  Job& job = start_job({.best = Best{"accuracy", Best::Mode::kMax, "val"}});
  const CheckpointId first = job.save(1, {{"accuracy", 1}});
  const CheckpointId second = job.save(2);
  EXPECT_TRUE(throws(ErrorCode::kNotFound, {"accuracy", "'val'"},
                     [&] { return read_state().select("best"); }));
  job.log.append(entry::Score{"val", first, {{"accuracy", 0.5}}});
  job.log.append(entry::Score{"val", second, {{"accuracy", 0.6}}});
  job.log.append(entry::Score{"test", first, {{"accuracy", 0.9}}});
  EXPECT_EQ(read_state().best()->published.id, second);
}

TEST_F(RetentionTest, TheRetireIsLoggedFirstAndTheManifestGoesNext) {
  Job& job = start_job({.last = 1});
  const CheckpointId old = save_steps(job, 1, 2)[0];
  std::vector<std::string> writes;
  job.store->before = [&](const Call& call) {
    if (call.writes()) writes.emplace_back(call.key);
  };
  const Collection done = job.collect().done;
  ASSERT_GT(writes.size(), 2);
  EXPECT_EQ(writes[0], entry_key(4));
  EXPECT_EQ(writes[1], old.folder() + "/manifest.json");
  EXPECT_THAT(done.retired, ElementsAre(old.str()));
  EXPECT_EQ(done.deleted, done.retired);
  EXPECT_GT(done.bytes_freed, 0);
}

TEST_F(RetentionTest, AnEvaluatorHoldsBackUpToItsLimit) {
  Job& job = start_job({.last = 1, .evaluators = {"val"}, .unscored = 3});
  job.log.append(entry::Register{"glance", true});
  const auto ids = save_steps(job, 1, 4);
  EXPECT_TRUE(job.collect().pending);
  EXPECT_THAT(live_steps(), ElementsAre(2, 3, 4));
  EXPECT_EQ(said("retired step 1 unscored: evaluator val "), 1);
  EXPECT_THAT(content(entry_key(7)), HasSubstr(R"("unscored":{")" + ids[0].str() + R"(":"val"})"));
  job.log.append(entry::Score{"val", ids[1]});
  job.collect();
  EXPECT_THAT(live_steps(), ElementsAre(3, 4));

  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"'vall'", "glance, val"},
                     [&] { return gc({.forget_evaluators = {"vall"}}); }));
  gc({.forget_evaluators = {"val"}});
  EXPECT_THAT(stored_steps(), ElementsAre(4));
  EXPECT_EQ(said("unscored"), 1);
}

TEST_F(RetentionTest, APinHoldsWhileItsCounterMovesAndThenLapses) {
  Job& job = start_job({.last = 1});
  const CheckpointId id = save_steps(job, 1, 2)[0];
  RunLog reader(store, env);
  const entry::Pin pin = take_pin(*store, reader, env, id, "val", 10s);
  EXPECT_TRUE(throws(ErrorCode::kFailed, {"pinned by val"},
                     [&] { job.log.append(entry::Retire{"", {id}}); }));
  for (std::uint64_t second = 0; second < 39; ++second) {
    if (second < 30) beat_pin(*store, pin.pin, second);
    ASSERT_TRUE(job.collect().pending);
    clock->advance(1s);
  }
  clock->advance(3s);
  EXPECT_FALSE(job.collect().pending);
  EXPECT_THAT(stored_steps(), ElementsAre(2));
  EXPECT_THAT(content(entry_key(5)), HasSubstr(R"("lapsed":true)"));
  EXPECT_FALSE(store->size(pin_key(pin.pin)));
  EXPECT_NO_THROW(release_pin(*store, reader, pin.pin));
  EXPECT_TRUE(
      throws(ErrorCode::kRetired, {}, [&] { return take_pin(*store, reader, env, id, "", 1s); }));
}

TEST_F(RetentionTest, APinThatACacheHoldsStillLapsesLater) {
  Job& job = start_job({.last = 1});
  job.store->lag_of_changes = 65s;
  RunLog reader(store, env);
  (void)take_pin(*store, reader, env, save_steps(job, 1, 2)[0], "val", 10s);
  for (int second = 0; second < 74; ++second, clock->advance(1s)) {
    ASSERT_TRUE(job.collect().pending);
  }
  clock->advance(4s);
  EXPECT_FALSE(job.collect().pending);
}

TEST_F(RetentionTest, APinThatWinsTheRaceForTheSlotIsRespected) {
  Job& job = start_job({.last = 1});
  const CheckpointId id = save_steps(job, 1, 2)[0];
  RunLog reader(store, env);
  job.store->before = [&](const Call& call) {
    if (call.verb == "create") (void)take_pin(*store, reader, env, id, "val", 10s);
  };
  EXPECT_TRUE(job.collect().pending);
  EXPECT_THAT(stored_steps(), ElementsAre(1, 2));
}

TEST_F(RetentionTest, GraceIsForFoldersWithAManifest) {
  Job& job = start_job({.last = 1, .grace = 60s});
  save_steps(job, 1, 2);
  const CheckpointId failed = job.write(3).id;
  store->remove({failed.folder() + "/manifest.json"});
  (void)abandon_checkpoint(job.log, {failed, "full"});
  EXPECT_TRUE(job.collect().pending);
  clock->advance(59s);
  EXPECT_TRUE(job.collect().pending);
  EXPECT_THAT(live_steps(), ElementsAre(2));
  EXPECT_THAT(stored_steps(), ElementsAre(1, 2));
  clock->advance(1s);
  EXPECT_FALSE(job.collect().pending);
  EXPECT_THAT(stored_steps(), ElementsAre(2));
}

TEST_F(RetentionTest, OnlyAttemptsThatCanNeverBePublishedAreGarbage) {
  Job& former = start_job();
  former.write(1);
  Job& job = start_job();
  job.write(2);
  job.save(3);
  job.write(4);
  write_small_checkpoint(*store, env, "other", {5, "0badf00d", 1});
  store->put(pin_key("abc"), "1");
  store->put("live/notes.json", "mine");
  job.collect();
  EXPECT_THAT(stored_steps(), ElementsAre(3, 4, 5));
  EXPECT_THAT(names_in("live"),
              ElementsAre("notes.json", "owner-" + job.owner + ".json", "reserve"));
  job.finish();
  job.collect();
  EXPECT_THAT(stored_steps(), ElementsAre(3, 5));
}

TEST_F(RetentionTest, ACheckpointPublishedDuringTheListingStays) {
  Job& job = start_job();
  job.save(1);
  const auto watched = std::make_shared<FaultyStore>(store);
  watched->before = [&](const Call& call) {
    if (call.verb != "list" || call.key != "steps") return;
    job.save(2);
    job.finish();
  };
  RunLog log(watched, env);
  Collector(watched, log, env, "").collect();
  EXPECT_THAT(stored_steps(), ElementsAre(1, 2));
}

TEST_F(RetentionTest, ACheckpointPublishedDuringARoundFreesTheSparedOne) {
  Job& job = start_job({.last = 1});
  save_steps(job, 1, 2);
  const auto watched = std::make_shared<FaultyStore>(store);
  bool saved = false;
  watched->before = [&](const Call& call) {
    if (call.verb == "create" && !std::exchange(saved, true)) job.save(3);
  };
  RunLog log(watched, env);
  Collector collector(watched, log, env, job.owner);
  EXPECT_TRUE(collector.collect().pending);
  EXPECT_FALSE(collector.collect().pending);
  EXPECT_THAT(stored_steps(), ElementsAre(3));
}

TEST_F(RetentionTest, UsersFilesStay) {
  Job& job = start_job({.last = 1});
  const CheckpointId old = save_steps(job, 1, 2)[0];
  store->put(old.folder() + "/results.csv", "mine");
  store->put(old.folder() + "/state/notes.txt", "mine");
  job.collect();
  EXPECT_THAT(names_in(old.folder(), true), ElementsAre("results.csv", "state/notes.txt"));
  EXPECT_THAT(gc().deleted, IsEmpty());
}

TEST_F(RetentionTest, ASharedFileStaysUntilItsLastUserGoes) {
  Job& job = start_job({.last = 1});
  const CheckpointId first = job.save(1);
  const std::string shared = model_file(first);
  const auto save_using = [&](std::int64_t step, const std::string& path) {
    entry::Publish publish = job.write(step);
    publish.uses = {path};
    publish_checkpoint(job.log, publish);
    job.collect();
  };
  save_using(2, shared);
  save_using(3, shared);
  EXPECT_THAT(names_in(first.folder(), true),
              ElementsAre(shared.substr(first.folder().size() + 1)));
  EXPECT_TRUE(throws(ErrorCode::kRetired, {"config.json"},
                     [&] { save_using(4, first.folder() + "/config.json"); }));
  job.save(5);
  job.collect();
  EXPECT_THAT(stored_steps(), ElementsAre(5));
}

TEST_F(RetentionTest, TheOwnerSparesTheNewestCheckpointOfTheRightSize) {
  Job& job = start_job({.last = 1});
  const auto ids = save_steps(job, 1, 3);
  store->put(model_file(ids[2]), "short");
  job.collect();
  EXPECT_THAT(stored_steps(), ElementsAre(2, 3));
  EXPECT_EQ(said("step 3 is damaged"), 1);
  job.save(4);
  job.collect();
  EXPECT_THAT(stored_steps(), ElementsAre(4));
}

TEST_F(RetentionTest, GcVerifiesBytesAndDeletesNothingWhileNoneIsWhole) {
  Job& job = start_job({.last = 1});
  const auto ids = save_steps(job, 1, 4);
  job.log.append(entry::Retire{job.owner, {ids[0]}});
  for (int i = 1; i < 4; ++i) flip_bit(model_file(ids[i]));
  gc();
  EXPECT_THAT(stored_steps(), ElementsAre(1, 2, 3, 4));
  EXPECT_EQ(said("no checkpoint is whole"), 1);
  flip_bit(model_file(ids[1]));
  gc();
  EXPECT_THAT(stored_steps(), ElementsAre(2, 4));
}

TEST_F(RetentionTest, AFailedReadIsNotDamage) {
  Job& job = start_job({.last = 1});
  save_steps(job, 1, 2);
  job.store->before = [](const Call& call) {
    if (call.key.ends_with("manifest.json")) throw Error(ErrorCode::kStorage, "503");
  };
  EXPECT_TRUE(throws(ErrorCode::kStorage, {"503"}, [&] { return job.collect(); }));
  job.store->before = nullptr;
  job.collect();
  EXPECT_THAT(stored_steps(), ElementsAre(2));
}

TEST_F(RetentionTest, PassedOverCheckpointsStayOutsideTheRuleUntilAskedFor) {
  const Keep keep{.last = 1, .best = Best{"accuracy"}};
  Job& former = start_job(keep);
  const CheckpointId good = former.save(1, {{"accuracy", 0.1}});
  const CheckpointId bad = former.save(2, {{"accuracy", 0.9}});
  Job& job = start_job(keep);
  job.log.append(entry::Resume{job.owner, good, {{bad.str(), "a flipped bit"}}});
  EXPECT_THAT(content(entry_key(5)), HasSubstr(R"("latest":")" + good.folder()));
  EXPECT_EQ(read_state().best()->published.id, good);
  EXPECT_EQ(read_state().select(bad.str()).passed_over, "a flipped bit");
  const CheckpointId again = job.save(2, {{"accuracy", 0.2}});
  EXPECT_EQ(read_state().select("2").published.id, again);
  job.collect();
  EXPECT_THAT(stored_steps(), ElementsAre(2, 2));
  EXPECT_THAT(gc({.passed_over = true}).deleted, ElementsAre(bad.str()));
}

TEST_F(RetentionTest, ADryRunWritesNothingAndPredictsTheRealOne) {
  Job& job = start_job({.last = 1, .evaluators = {"val"}});
  job.write(1);
  save_steps(job, 2, 4);
  const auto before = names_in("", true);
  const Collection predicted = gc({.dry_run = true, .forget_evaluators = {"val"}});
  EXPECT_EQ(names_in("", true), before);
  const Collection done = gc({.forget_evaluators = {"val"}});
  EXPECT_EQ(done.deleted.size(), 3);
  EXPECT_EQ(predicted.retired, done.retired);
  EXPECT_EQ(predicted.deleted, done.deleted);
  EXPECT_EQ(predicted.bytes_freed, done.bytes_freed);
}

TEST_F(RetentionTest, AGapPastTheEndStopsCollection) {
  Job& job = start_job({.last = 1});
  const CheckpointId id = save_steps(job, 1, 2)[0];
  RunLog reader(store, env);
  (void)take_pin(*store, reader, env, id, "val", 10s);
  reader.append(entry::Register{"val"});
  store->remove({entry_key(4)});
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {"000000000004.json"}, [&] { return job.collect(); }));
  EXPECT_THAT(stored_steps(), ElementsAre(1, 2));
}

TEST_F(RetentionTest, TheReserveStaysWhileACompleteRunHasAnythingToRetire) {
  Job& job = start_job({.last = 1, .evaluators = {"val"}});
  save_steps(job, 1, 2);
  job.finish();
  job.collect();
  EXPECT_THAT(stored_steps(), ElementsAre(1, 2));
  EXPECT_EQ(store->size(kReserveKey), kMiB);
  job.collector->collect({.forget_evaluators = {"val"}});
  EXPECT_THAT(stored_steps(), ElementsAre(2));
  EXPECT_EQ(store->size(kReserveKey), std::nullopt);
}

TEST_F(RetentionTest, AFullDiskWithNoReserveDoesNotWedgeCollection) {
  Job& job = start_job({.last = 1});
  const CheckpointId garbage = job.write(1).id;
  save_steps(job, 2, 3);
  job.store->before = [&](const Call& call) {
    if (call.verb == "create" && !names_in(garbage.folder()).empty()) {
      throw Error(ErrorCode::kNoSpace, "full");
    }
  };
  job.collect();
  EXPECT_THAT(stored_steps(), ElementsAre(3));
}

}  // namespace
}  // namespace stepwell::test
