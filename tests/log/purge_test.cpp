// Runs on a file system that deletes old files, and runs that are moved or deleted while in use.
#include "storage/run/log/codec.h"
#include "storage/run/log/log_files.h"
#include "storage/run/reading/reading.h"
#include "storage/run/retention/pin.h"
#include "tests/log/reader_fixture.h"

namespace stepwell::test {
namespace {

class PurgeTest : public ReaderFixture {
 protected:
  // Each checkpoint's step is the number of its entry.
  static void save_until(Job& job, std::int64_t sequence) {
    while (job.log.refresh().sequence < sequence) job.save(job.log.state().sequence + 1);
  }

  void lose_entries(std::int64_t first, std::int64_t last) {
    for (std::int64_t sequence = first; sequence <= last; ++sequence)
      store->remove({entry_key(sequence)});
  }

  void age_log() {
    for (const auto& file : std::filesystem::directory_iterator(location + "/log")) {
      std::filesystem::last_write_time(file, std::filesystem::file_time_type::clock::now() - 1000h);
    }
  }

  int purge_log() {
    int count = 0;
    for (const std::string& name : names_in("log")) {
      const std::string path = location + "/log/" + name;
      const auto limit = std::filesystem::file_time_type::clock::now() - 500h;
      if (std::filesystem::last_write_time(path) < limit)
        count += std::filesystem::remove(path) ? 1 : 0;
    }
    return count;
  }

  bool verifies() { return Reading(view()).verify("").problems.empty(); }
};

TEST_F(PurgeTest, APublishKeepsWhatTheLogNeedsAsYoungAsItself) {
  Job& job = start_job();
  job.log.append(entry::Register{"accuracy"});
  int purged = 0;
  for (const std::int64_t length : {5, 31, 32, 33, 70, 97, 170, 230}) {
    save_until(job, length - 1);
    age_log();
    save_until(job, length);
    purged += purge_log();
    RunLog log(store, env);
    EXPECT_EQ(encode_summary(log.refresh()), encode_summary(job.log.state())) << length;
    EXPECT_FALSE(log.damage()) << length;
  }
  EXPECT_GT(purged, 200);
  EXPECT_EQ(said("is gone"), 0);
  EXPECT_TRUE(verifies());
  EXPECT_EQ(said("older entries"), 1);
  start_job().save(1000);
  EXPECT_EQ(live_steps().size(), 229);
}

TEST_F(PurgeTest, ALiveJobMakesUpForEntriesThatItNeeded) {
  for (int remote = 0; remote < 2; ++remote) {
    if (remote == 1) use_bucket();
    Job& job = start_job({.every = 7});
    job.log.append(entry::Register{"accuracy"});
    save_until(job, 10);
    lose_entries(1, 8);
    RunLog reader(store, env);
    EXPECT_EQ(reader.refresh().checkpoints.size(), 8);
    EXPECT_TRUE(reader.damage());
    for (const std::int64_t length : {11, 33, 100}) {
      save_until(job, length);
      EXPECT_EQ(encode_summary(read_state()), encode_summary(job.log.state())) << length;
      EXPECT_EQ(encode_summary(reader.refresh()), encode_summary(job.log.state())) << length;
      EXPECT_FALSE(reader.damage());
    }
    EXPECT_EQ(said("is gone, so"), remote + 1);
  }
}

TEST_F(PurgeTest, AnIdleRunThatLostItsOldestEntriesGoesOnInPlace) {
  for (std::int64_t lost = 1; lost <= 9; ++lost) {
    use_bucket();
    Job& first = new_job();
    first.request.claim.identity = {{"seed", "1"}};
    first.start();
    save_until(first, 9);
    const entry::Publish unpublished = first.write(50);
    first.finish();
    lose_entries(1, lost);

    // With only its `finish` left, the log cannot tell that the last folder was never published.
    Steps steps{2, 3, 4, 5, 6, 7, 8, 9};
    if (lost == 9) steps.push_back(unpublished.id.step);
    EXPECT_EQ(live_steps(), steps) << lost;
    EXPECT_EQ(read_state().latest()->published.id.step, 9) << lost;
    EXPECT_TRUE(
        throws(ErrorCode::kDamaged, {"start its job again"}, [&] { Reading(view()).collect({}); }));

    Job& second = new_job();
    second.request.claim.identity = {{"seed", "1"}};
    second.start();
    second.save(60);
    second.collect();
    steps.push_back(60);
    EXPECT_EQ(live_steps(), steps) << lost;
    EXPECT_EQ(stored_steps(), steps) << lost;
    EXPECT_TRUE(verifies()) << lost;
    EXPECT_TRUE(throws(ErrorCode::kMismatch, {"seed"}, [&] { start_job(); }));
  }
}

TEST_F(PurgeTest, AnOwnerWhoseClaimIsLostIsStillRespected) {
  Job& owner = start_job();
  save_until(owner, 6);
  lose_entries(1, 3);
  Job& rival = new_job();
  rival.store->before = [&](const Call& call) {
    if (call.key == heartbeat_key(owner.owner)) owner.beat();
  };
  EXPECT_TRUE(throws(ErrorCode::kNotOwner, {"another job"}, [&] { rival.start(); }));
}

TEST_F(PurgeTest, ABadEntryIsNotTakenForAPurge) {
  save_until(start_job(), 9);
  lose_entries(1, 3);
  flip_bit(entry_key(6));
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {"--salvage"}, [&] { start_job(); }));
}

// The purge has taken the zombie's next number, with or without the last one that it read.
TEST_F(PurgeTest, AReplacedJobWritesNothingIntoAPurgedNumber) {
  for (const std::int64_t first_lost : {1, 4}) {
    use_bucket();
    Job& zombie = start_job();
    save_until(zombie, 3);
    const entry::Publish late = zombie.write(4);
    save_until(start_job(), 40);
    clock->sleep(1h);
    lose_entries(first_lost, 20);
    EXPECT_TRUE(throws(ErrorCode::kNotOwner, {"was replaced"},
                       [&] { publish_checkpoint(zombie.log, late); }));
    EXPECT_FALSE(store->size(entry_key(4)));
  }
}

TEST_F(PurgeTest, AnEntryThatStalledIntoAPurgedNumberIsBelievedByNobody) {
  use_bucket();
  Job& zombie = start_job();
  save_until(zombie, 3);
  RunLog laggard(store, env);
  laggard.refresh();
  const entry::Publish late = zombie.write(4);
  zombie.store->before = [&](const Call& call) {
    if (call.verb != "create") return;
    save_until(start_job(), 40);
    clock->sleep(1h);
    lose_entries(4, 20);
  };
  EXPECT_TRUE(
      throws(ErrorCode::kStorage, {"cannot tell"}, [&] { publish_checkpoint(zombie.log, late); }));
  ASSERT_TRUE(store->size(entry_key(4)));
  EXPECT_EQ(laggard.refresh().sequence, 40);
  EXPECT_EQ(laggard.state().find(late.id), nullptr);
  EXPECT_EQ(read_state().find(late.id), nullptr);
  EXPECT_TRUE(throws(ErrorCode::kNotOwner, {},
                     [&] { return abandon_checkpoint(zombie.log, {late.id, ""}); }));
}

TEST_F(PurgeTest, AWriterThatWasLastElectedLongAgoStillPublishes) {
  Job& job = start_job();
  RunLog writer(store, env);
  publish_checkpoint(writer, job.write(2));
  save_until(job, 70);
  lose_entries(1, 63);
  publish_checkpoint(writer, job.write(71));
  EXPECT_EQ(live_steps().size(), 70);
}

TEST_F(PurgeTest, AMovedRunIsNotMadeAgainByItsJobOrItsReaders) {
  Job& job = start_job();
  const CheckpointId id = job.save(1);
  const std::shared_ptr<Store> readers = open_store(location, env);
  RunLog log(readers, env);
  log.refresh();
  std::filesystem::rename(location, location + ".old");
  EXPECT_TRUE(throws(ErrorCode::kNotFound, {"moved"}, [&] { job.beat(); }));
  EXPECT_TRUE(throws(ErrorCode::kNotFound, {"moved"}, [&] { return job.write(2); }));
  EXPECT_TRUE(throws(ErrorCode::kNotFound, {"moved"}, [&] { beat_pin(*readers, "ab", 1); }));
  EXPECT_TRUE(throws(ErrorCode::kNotFound, {"moved"},
                     [&] { return take_pin(*readers, log, env, id, "", 1s); }));
  EXPECT_FALSE(std::filesystem::exists(location));
}

TEST_F(PurgeTest, ASaveIntoAnEmptiedRunIsTakenBack) {
  for (int remote = 0; remote < 2; ++remote) {
    if (remote == 1) use_bucket();
    Job& job = start_job();
    job.save(1);
    store->remove(names_in("", true));
    store->tidy("steps");
    EXPECT_TRUE(throws(ErrorCode::kNotOwner, {"deleted"}, [&] { return job.save(2); }));
    EXPECT_THAT(stored_steps(), IsEmpty());
    EXPECT_NO_THROW(start_job());
  }
}

TEST_F(PurgeTest, ASaveIntoARunThatLostOnlyItsLogIsLeftForSalvage) {
  Job& job = start_job();
  job.save(1);
  lose_entries(1, 2);
  EXPECT_TRUE(throws(ErrorCode::kNotOwner, {"deleted"}, [&] { return job.save(2); }));
  EXPECT_THAT(stored_steps(), ElementsAre(1, 2));
}

}  // namespace
}  // namespace stepwell::test
