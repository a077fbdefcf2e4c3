#include "storage/run/reading/reading.h"

#include <thread>

#include "storage/run/log/log_files.h"
#include "storage/run/retention/pin.h"
#include "tests/log/reader_fixture.h"

namespace stepwell::test {
namespace {

namespace fs = std::filesystem;
using ReadingTest = ReaderFixture;

TEST_F(ReadingTest, ListsOpensAndReports) {
  Job& job = start_job({.best = Best{"accuracy"}});
  job.save(10, {{"loss", 2}});
  job.save(20);
  RunReader reader(location, {.name = "val", .log = sink});
  {
    Checkpoint checkpoint = reader.open("10");
    EXPECT_EQ(first_weight(checkpoint), 10);
    EXPECT_EQ(checkpoint.metadata().at("note"), "hello");
    EXPECT_EQ(checkpoint.tensors().size(), 2);
    EXPECT_EQ(checkpoint.local_folder(), checkpoint.info().path);
    checkpoint.report({{"accuracy", 0.5}});
    EXPECT_TRUE(checkpoint.info().best);
    checkpoint.export_to(folder.path() / "out");
    EXPECT_TRUE(fs::exists(folder.path() / "out/model.safetensors"));
    EXPECT_EQ(read_state().pins.size(), 1);
  }
  RunReader(location).open().report({{"accuracy", 1}});
  EXPECT_THAT(read_state().pins, IsEmpty());
  EXPECT_THAT(read_state().registered, IsEmpty());
  EXPECT_EQ(reader.list().at(0).metrics, (Metrics{{"accuracy", 0.5}, {"loss", 2}}));
  EXPECT_EQ(reader.open("Best").info().step, 10);
  EXPECT_TRUE(
      throws(ErrorCode::kNotFound, {"step 15", "20, 10"}, [&] { return reader.open("15"); }));
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"newest"}, [&] { return reader.open("newest"); }));
  EXPECT_TRUE(
      throws(ErrorCode::kInvalid, {"name"}, [&] { return RunReader(location, {"a\x1b"}); }));
}

TEST_F(ReadingTest, AThreadKeepsThePinsCounterMoving) {
  start_job().save(1);
  std::optional checkpoint = RunReader(location, {.pin_timeout = 50ms}).open();
  const std::string token = read_state().pins.begin()->first;
  std::set<std::optional<std::uint64_t>> readings;
  for (int tries = 0; readings.size() < 4 && tries < 10'000; ++tries) {
    readings.insert(read_pin_counter(*store, token));
    std::this_thread::sleep_for(5ms);
  }
  EXPECT_EQ(readings.size(), 4);
  checkpoint.reset();
  EXPECT_EQ(read_pin_counter(*store, token), std::nullopt);
}

TEST_F(ReadingTest, RetiredIsNeverTakenForDamaged) {
  Job& job = start_job({.last = 1});
  job.save(1);
  const Checkpoint lapsed = Reading(view()).open("latest");
  release_pin(*store, job.log, read_state().pins.begin()->first, true);
  Reading read_only(view("val"));
  deny_writes();
  Checkpoint unpinned = read_only.open("latest");
  unpinned.report({});
  const CheckpointId second = job.save(2);
  job.collect();
  EXPECT_TRUE(throws(ErrorCode::kRetired, {}, [&] { return first_weight(lapsed); }));
  EXPECT_TRUE(throws(ErrorCode::kRetired, {}, [&] { return unpinned.local_folder(); }));

  const std::string file = model_file(second);
  store->remove({file});
  EXPECT_TRUE(
      throws(ErrorCode::kDamaged, {file}, [&] { return first_weight(read_only.open("2")); }));
  EXPECT_EQ(said("reading without pins"), 1);
  EXPECT_EQ(said("scores of val are not recorded"), 1);
}

TEST_F(ReadingTest, LatestIsTriedAgainAfterALostRace) {
  Job& job = start_job({.last = 1});
  job.save(1);
  Reading reading(view());
  reader_store->before = [&](const Call& call) {
    if (call.verb != "create" || job.log.state().published_count == 3) return;
    job.save(job.log.state().published_count + 1);
    job.collect();
  };
  EXPECT_EQ(first_weight(reading.open("latest")), 3);
}

TEST_F(ReadingTest, ARemoteCheckpointIsCopiedVerifiedAndRemoved) {
  use_bucket();
  const CheckpointId id = start_job().save(1);
  const std::string model = fs::path(model_file(id)).filename();
  fs::path copy;
  {
    Checkpoint checkpoint = Reading(view()).open("latest");
    copy = checkpoint.local_folder();
    EXPECT_EQ(open_store(copy.string(), env)->read(model, kMiB), content(model_file(id)));
    EXPECT_TRUE(fs::exists(copy / "config.json"));
    EXPECT_FALSE(fs::exists(copy / "state"));
    EXPECT_EQ(checkpoint.local_folder(true), copy);
    EXPECT_EQ(open_store(copy.string(), env)->list("", {true}).size(),
              names_in(id.folder(), true).size());
  }
  EXPECT_FALSE(fs::exists(copy));
  flip_bit(model_file(id));
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {model},
                     [&] { return Reading(view()).open("1").local_folder(); }));
}

TEST_F(ReadingTest, FilesInOtherFoldersAreLinkedTogether) {
  Job& job = start_job({.last = 1});
  const CheckpointId first = job.save(1);
  entry::Publish second = job.write(2);
  const std::string own = second.id.folder() + "/config.json";
  const std::string shared = first.folder() + "/config.json";
  const std::string key = second.id.folder() + "/manifest.json";
  std::string manifest = content(key);
  manifest.replace(manifest.find(own), own.size(), shared);
  manifest.replace(22, 32, 32, '0');
  manifest.replace(22, 32, hash_text(manifest).hex());
  store->put(key, manifest);
  store->remove({own});
  second.manifest_hash = hash_text(manifest).tagged();
  second.uses = {shared};
  publish_checkpoint(job.log, second);
  job.collect();

  Checkpoint checkpoint = Reading(view()).open("latest");
  const fs::path links = checkpoint.local_folder();
  EXPECT_TRUE(fs::equivalent(links / "config.json", store->url(shared)));
  EXPECT_TRUE(fs::exists(links / fs::path(model_file(second.id)).filename()));
}

TEST_F(ReadingTest, VerifyNamesEveryBadFileAndWritesNothing) {
  Job& job = start_job();
  const std::array ids{job.save(1), job.save(2), job.save(3), job.save(4)};
  job.log.append(entry::Resume{job.owner, ids[2]});
  Reading reading(view());
  reader_store->before = [](const Call& call) { EXPECT_FALSE(call.writes()) << call.key; };
  EXPECT_THAT(reading.verify("").problems, IsEmpty());

  flip_bit(model_file(ids[1]));
  store->remove({ids[1].folder() + "/config.json"});
  flip_bit(ids[3].folder() + "/manifest.json");
  flip_bit(entry_key(2));
  const Verification all = reading.verify("");
  EXPECT_EQ(all.checkpoints, 4);
  std::vector<std::string> lines;
  lines.reserve(all.problems.size());
  for (const auto& problem : all.problems)
    lines.push_back(problem.checkpoint + ":" + problem.message);
  EXPECT_THAT(lines,
              testing::UnorderedElementsAre(
                  HasSubstr(entry_key(2)), HasSubstr(model_file(ids[1])), HasSubstr("config.json"),
                  testing::AllOf(testing::StartsWith(ids[3].str()), HasSubstr("passed over"))));
  EXPECT_EQ(reading.verify("1").problems.size(), 1);
}

TEST_F(ReadingTest, VerifyIgnoresWhatIsRetiredMeanwhile) {
  Job& job = start_job({.last = 1});
  job.save(1);
  job.save(2);
  Reading reading(view());
  reader_store->before = [&](const Call& call) {
    if (call.key.ends_with(".safetensors")) job.collect();
  };
  const Verification result = reading.verify("");
  EXPECT_THAT(result.problems, IsEmpty());
  EXPECT_EQ(result.checkpoints, 1);
}

TEST_F(ReadingTest, ADamagedLogIsReadAsFarAsItGoes) {
  Job& job = start_job();
  job.save(1);
  job.save(2);
  flip_bit(entry_key(3));
  Reading reading(view());
  EXPECT_EQ(reading.list(false).size(), 1);
  EXPECT_EQ(first_weight(reading.open("latest")), 1);
  EXPECT_EQ(said("000000000003.json"), 1);
  EXPECT_EQ(reading.status().state, State::kDamaged);
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {"--salvage"}, [&] { return reading.collect({}); }));

  fs::remove_all(location + "/log");
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {"log is missing"}, [&] { return reading.list(false); }));
  EXPECT_EQ(reading.verify("").problems.size(), 1);
}

TEST_F(ReadingTest, CollectOutwaitsADeadPinAndTheGraceButNotALivePin) {
  Job& job = start_job({.last = 1, .grace = 5s});
  (void)take_pin(*store, job.log, env, job.save(1), "dead", 10s);
  const entry::Pin live = take_pin(*store, job.log, env, job.save(2), "alive", 1h);
  job.save(3);
  std::uint64_t counter = 0;
  clock->on_sleep = [&] { beat_pin(*store, live.pin, ++counter); };
  EXPECT_EQ(Reading(view()).collect({}).deleted.size(), 1);
  EXPECT_THAT(stored_steps(), ElementsAre(2, 3));
  EXPECT_GE(clock->elapsed(), 15s);
  EXPECT_LT(clock->elapsed(), 16s);
  EXPECT_GE(said("waiting for the pin of"), 1);
  EXPECT_EQ(said("waiting for keep.grace"), 1);
}

TEST_F(ReadingTest, AnAbsentRunPointsToRunsNearby) {
  const CheckpointId id = start_job().save(1);
  const std::string runs = folder.path() / "runs";
  for (int i = 0; i < 40; ++i) fs::create_directory(runs + "/a" + std::to_string(i));
  for (const std::string& wrong : {runs + "/mnsit", location + "/steps",
                                   location + "/" + id.folder() + "/state", runs + "/zz/.."}) {
    // Forty folders that are no runs come first, except by likeness.
    if (wrong.ends_with("..")) {
      for (int i = 0; i < 40; ++i) fs::remove(runs + "/a" + std::to_string(i));
    }
    const RunStatus status = RunReader(wrong).status();
    EXPECT_EQ(status.state, State::kAbsent);
    EXPECT_THAT(status.nearby_runs, ElementsAre(location)) << wrong;
    EXPECT_TRUE(throws(ErrorCode::kNotFound, {"no run at", location},
                       [&] { return RunReader(wrong).list(); }));
  }
  EXPECT_FALSE(fs::exists(runs + "/mnsit"));
}

TEST_F(ReadingTest, StatusSaysWhatIsGoingOn) {
  Job& job = start_job({.evaluators = {"val"}});
  Reading reading(view());
  const auto shows = [&](State state, const std::string& words) {
    const RunStatus status = reading.status();
    EXPECT_EQ(status.state, state) << words;
    EXPECT_THAT(status.explanation, HasSubstr(words));
  };
  Heartbeat beat;
  clock->on_sleep = [&] { job.beat(beat); };
  shows(State::kStarting, "starting up");
  beat = {.training = true, .step = 7, .next_save_step = 100};
  shows(State::kTraining, "training is at step 7 and the first save is due at step 100");
  EXPECT_TRUE(
      throws(ErrorCode::kNotFound, {"first save is due"}, [&] { return reading.open("latest"); }));
  job.save(5);
  shows(State::kTraining, "next save");
  EXPECT_EQ(reading.status().next_save_step, 100);
  beat.next_save_in = 90s;
  EXPECT_EQ(reading.status().next_save_step, std::nullopt);
  EXPECT_EQ(reading.status().evaluators.at(0).unscored, 1);
  beat.saving_step = 6;
  beat.save_waiting_for = "rank 2 (node09)";
  shows(State::kTraining, "step 6 is being saved");
  beat.save_age = 5s;
  shows(State::kSaveWaiting, "a save is waiting for rank 2 (node09)");
  beat.save_failures = 2;
  beat.save_error = "No space left on device";
  shows(State::kSavesFailing, "No space left on device");
  clock->on_sleep = nullptr;
  shows(State::kOwnerSilent, "silent since 2027-01-15 08:00:00 UTC, at step 7");
  job.finish(entry::Finish::Outcome::kFailed, "rank 1 died");
  shows(State::kFailed, "failed at step 99: rank 1 died");
  start_job().finish(entry::Finish::Outcome::kStopped);
  shows(State::kStopped, "stopped");
  fs::remove_all(location);
  shows(State::kAbsent, "no run at " + location);
  store = open_store(location, env);
  start_job().finish();
  shows(State::kCompleted, "completed at step 99");
}

}  // namespace
}  // namespace stepwell::test
