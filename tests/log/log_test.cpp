#include <fmt/core.h>

#include "base/hash.h"
#include "storage/run/checksummed_json.h"
#include "storage/run/log/codec.h"
#include "storage/run/log/log_files.h"
#include "storage/run/log/verify_log.h"
#include "tests/log/fixture.h"

namespace stepwell::test {
namespace {

class LogTest : public RunFixture {
 protected:
  // Appends an entry as another program would. `fields` come last, so they win.
  void append_raw(const std::string& fields) {
    const RunState state = read_state();
    const std::string text = fmt::format(
        R"({{"format":1,"run":"{}","sequence":{},"previous":"{}","token":"t",{}}})", state.run_id,
        state.sequence + 1, stated_checksum(content(entry_key(state.sequence))), fields);
    store->put(entry_key(state.sequence + 1), add_checksum(text));
  }

  static void fill(Job& job, std::int64_t sequence) {
    while (job.log.refresh().sequence < sequence) {
      job.log.append(entry::Publish{{job.log.state().sequence, job.owner, 1}});
    }
  }
};

TEST_F(LogTest, AnEntryIsOneLineThatOutsidersCanCheck) {
  Job& job = start_job();
  const CheckpointId id = job.save(1200);
  job.log.append(entry::Register{"val\n\"x\""});
  std::string text = content("log/000000000003.json");
  EXPECT_EQ(text.find('\n'), text.size() - 1);
  EXPECT_THAT(text, HasSubstr(R"("latest":"steps/)" + id.str() + '"'));
  EXPECT_THAT(text, HasSubstr(R"("previous":")" + content(entry_key(2)).substr(13, 41)));
  EXPECT_THAT(content(entry_key(1)), HasSubstr(R"("latest":null)"));
  const std::string digits = text.substr(22, 32);
  EXPECT_EQ(hash_text(text.replace(22, 32, 32, '0')).hex(), digits);
}

TEST_F(LogTest, EveryFlippedBitIsDamage) {
  start_job();
  const std::string good = content(entry_key(1));
  for (std::size_t bit = 0; bit < good.size() * 8; ++bit) {
    std::string bad = good;
    bad[bit / 8] = static_cast<char>(bad[bit / 8] ^ (1 << (bit % 8)));
    ASSERT_TRUE(throws(ErrorCode::kDamaged, {"it"}, [&] { return decode_entry(bad, "it"); }))
        << bit;
  }
}

TEST_F(LogTest, BadValuesUnderAGoodChecksumAreDamage) {
  for (const char* fields :
       {R"("kind":"pin","pin":"../x","id":"000000001-00000000-1")", R"("kind":7)",
        R"("kind":"publish","id":"../../etc")", R"("kind":"unregister","name":"a","time_ms":1e300)",
        R"("kind":"score","name":"a","id":"000000001-00000000-1","metrics":{"a":[]})",
        R"("kind":"x","summary":{"after":0,"entries":[]})", R"("kind":"x","sequence":1)"}) {
    const std::string text = add_checksum(
        fmt::format(R"({{"format":1,"run":"r","sequence":32,"token":"t",{}}})", fields));
    EXPECT_TRUE(throws(ErrorCode::kDamaged, {}, [&] { return decode_entry(text, "it"); }))
        << fields;
  }
}

TEST_F(LogTest, NothingIsWrittenThatReadersWouldRefuse) {
  Job& job = start_job();
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"name"}, [&] { job.log.append(entry::Register{""}); }));
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"limit"},
                     [&] { job.log.append(entry::Register{std::string(kMaxChangeBytes, 'x')}); }));
  EXPECT_EQ(read_state().sequence, 1);
}

TEST_F(LogTest, UnknownFieldsAreIgnoredAndAnUnknownKindForbidsWriting) {
  Job& job = start_job();
  append_raw(R"("kind":"register","name":"val","colour":{"a":[1]})");
  job.save(1);
  EXPECT_TRUE(read_state().registered.contains("val"));
  append_raw(R"("kind":"teleport")");
  EXPECT_THAT(live_steps(), ElementsAre(1));
  EXPECT_TRUE(throws(ErrorCode::kUnsupported, {"teleport", "newer"}, [&] { job.save(2); }));
}

TEST_F(LogTest, AnUnknownFeatureOrANewerFormatForbidsReading) {
  start_job();
  append_raw(R"("kind":"register","name":"a","requires":["zstd"])");
  EXPECT_TRUE(throws(ErrorCode::kUnsupported, {"zstd"}, [&] { return read_state(); }));
  store->remove({entry_key(2)});
  append_raw(R"("format":2)");
  EXPECT_TRUE(throws(ErrorCode::kUnsupported, {"format 2"}, [&] { return read_state(); }));
}

TEST_F(LogTest, ALostReplyMakesOneEntry) {
  Job& job = start_job();
  job.store->after_create = [](const Call&) { throw Error(ErrorCode::kTimeout, "no reply"); };
  job.log.append(entry::Register{"a"});
  EXPECT_EQ(read_state().sequence, 2);
}

TEST_F(LogTest, AWriteThatLandsBetweenTriesIsRecognised) {
  Job& job = start_job();
  std::string in_flight;
  job.store->before = [&](const Call& call) {
    if (call.verb != "create") return;
    if (in_flight.empty()) {
      in_flight = call.content;
      throw Error(ErrorCode::kTimeout, "no reply");
    }
    EXPECT_EQ(call.content, in_flight);
    (void)store->create(call.key, in_flight);
  };
  job.log.append(entry::Register{"a"});
  EXPECT_EQ(read_state().sequence, 2);
}

TEST_F(LogTest, APublishThatLandsAfterItsFailureBeatsTheAbandon) {
  Job& job = start_job();
  entry::Publish publish = job.write(1);
  publish.writer = 3;
  std::string in_flight;
  job.store->before = [&](const Call& call) {
    if (call.verb != "create") return;
    in_flight = call.content;
    throw Error(ErrorCode::kTimeout, "no reply");
  };
  EXPECT_TRUE(
      throws(ErrorCode::kTimeout, {}, [&] { return publish_checkpoint(job.log, publish); }));
  job.store->before = [&](const Call& call) {
    if (call.verb == "create") (void)store->create(entry_key(2), in_flight);
  };
  EXPECT_EQ(abandon_checkpoint(job.log, {publish.id, "late"}), 3);
  EXPECT_EQ(read_state().sequence, 2);
}

TEST_F(LogTest, TheLoserOfARaceOutwaitsAStaleAbsenceSyncsAndDecidesAgain) {
  Job& job = start_job();
  RunLog(store, env).append(entry::Register{"quick"});
  job.store->lag = 60s;
  job.store->looks_absent = [&](auto key) { return key == entry_key(2) && clock->elapsed() < 50s; };
  bool synced = false;
  job.store->before = [&](const Call& call) { synced = synced || call.verb == "sync"; };
  Steps seen;
  job.log.append([&](const RunState& state) {
    seen.push_back(state.sequence);
    EXPECT_EQ(synced, state.sequence == 2);
    return entry::Register{"slow"};
  });
  EXPECT_THAT(seen, ElementsAre(1, 2));
  EXPECT_EQ(read_state().registered.size(), 2);
}

TEST_F(LogTest, OnlyTheFirstEndOfAnAttemptIsAdmitted) {
  Job& job = start_job();
  entry::Publish publish{.id = {10, job.owner, 1}, .writer = 1};
  EXPECT_EQ(publish_checkpoint(job.log, publish), 1);
  publish.writer = 2;
  EXPECT_EQ(publish_checkpoint(job.log, publish), 1);

  publish.id = {20, job.owner, 1};
  EXPECT_EQ(abandon_checkpoint(job.log, {publish.id, "slow"}), std::nullopt);
  EXPECT_EQ(abandon_checkpoint(job.log, {publish.id, "again"}), std::nullopt);
  EXPECT_TRUE(
      throws(ErrorCode::kFailed, {"abandoned"}, [&] { publish_checkpoint(job.log, publish); }));

  // The third attempt fences the second, whose abandon was never logged.
  publish_checkpoint(job.log, {{20, job.owner, 3}});
  EXPECT_TRUE(
      throws(ErrorCode::kFailed, {}, [&] { publish_checkpoint(job.log, {{20, job.owner, 2}}); }));
  EXPECT_EQ(read_state().sequence, 4);
}

TEST_F(LogTest, AGapAtTheEndForbidsWritingButNotReading) {
  fill(start_job(), 6);
  store->put("log/README", "mine");
  store->put("log/000000000009.json.bak", "mine");
  EXPECT_NO_THROW(RunLog(store, env).append(entry::Register{"a"}));
  const std::string lost = content(entry_key(4));
  store->remove({entry_key(4)});
  RunLog log(store, env);
  EXPECT_EQ(log.refresh().checkpoints.size(), 2);
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {"000000000004.json is missing", "cp --salvage"},
                     [&] { log.append(entry::Register{"b"}); }));
  store->put(entry_key(4), lost);
  log.append(entry::Register{"b"});
  EXPECT_EQ(log.state().sequence, 8);
}

TEST_F(LogTest, ABadSummaryLeavesWhatPrecedesIt) {
  use_bucket();
  fill(start_job(), 100);
  flip_bit(entry_key(96));
  RunLog log(store, env);
  EXPECT_EQ(log.refresh().sequence, 95);
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {"000000000096.json"}, [&] { log.require_writable(); }));
}

TEST_F(LogTest, VerifyNamesEveryProblem) {
  use_bucket();
  fill(start_job(), 12);
  const std::string foreign = content(entry_key(11));
  use_bucket();
  fill(start_job(), 12);
  EXPECT_THAT(verify_log(*store, env), IsEmpty());
  flip_bit(entry_key(2));
  store->remove({entry_key(4), entry_key(5)});
  store->put(entry_key(7), content(entry_key(8)));
  const Envelope fork{decode_entry(content(entry_key(1)), "").run_id, 9, "xxh3-128:0", "t"};
  store->put(entry_key(9), seal_entry(encode_body(fork, entry::Register{"a"})));
  store->put(entry_key(11), foreign);
  EXPECT_THAT(verify_log(*store, env),
              ElementsAre(HasSubstr("02.json fails its checksum"), HasSubstr("04.json is missing"),
                          HasSubstr("07.json holds entry 8"), HasSubstr("09.json does not follow"),
                          HasSubstr("10.json does not follow"),
                          HasSubstr("11.json belongs to another run")));
}

TEST_F(LogTest, NothingIsAppendedToARunThatWasDeletedOrReplaced) {
  Job& job = start_job();
  const entry::Publish publish{{1, job.owner, 1}};
  const auto attempt = [&] { return publish_checkpoint(job.log, publish); };
  std::filesystem::remove_all(location);
  EXPECT_TRUE(throws(ErrorCode::kNotOwner, {"deleted"}, attempt));
  store = open_store(location, env);
  Job& other = start_job();
  EXPECT_TRUE(throws(ErrorCode::kNotOwner, {"replaced"}, attempt));
  other.save(5);
  EXPECT_TRUE(throws(ErrorCode::kNotOwner, {"replaced"}, attempt));
  EXPECT_EQ(read_state().sequence, 2);
}

TEST_F(LogTest, AFullDiskCostsTheReserveAndThenTheSummary) {
  Job& job = start_job();
  fill(job, 31);
  job.store->before = [&](const Call& call) {
    if (call.verb == "create" && (store->size(kReserveKey) || call.content.size() > 1000)) {
      throw Error(ErrorCode::kNoSpace, "full");
    }
  };
  EXPECT_EQ(store->size(kReserveKey), kMiB);
  fill(job, 32);
  EXPECT_EQ(store->size(kReserveKey), std::nullopt);
  job.store->before = nullptr;
  fill(job, 70);
  EXPECT_EQ(encode_summary(read_state()), encode_summary(job.log.state()));
  job.collect();
  EXPECT_EQ(store->size(kReserveKey), kMiB);
}

entry::Change random_change(const RunState& state, std::mt19937_64& random, int appetite) {
  const auto pick = [&](std::size_t count) { return static_cast<std::size_t>(random() % count); };
  const std::string name = fmt::format("{:x}", pick(4));
  const std::string& owner = state.claim->owner;
  const CheckpointId next{state.sequence, owner, 1};
  const CheckpointId some = state.checkpoints.empty()
                                ? next
                                : state.checkpoints[pick(state.checkpoints.size())].published.id;
  const Metrics metrics{
      {"m" + name, pick(9) == 0 ? std::nan("") : 0.1 * static_cast<double>(pick(99))}};
  switch (pick(11 + appetite)) {
    case 0:
      return entry::Claim{.owner = fmt::format("{:08x}", state.sequence),
                          .identity = {{"summary", name}},
                          .keep = {.last = 2, .best = Best{"m1"}, .evaluators = {name}},
                          .side_files = {name}};
    case 1:
      return entry::Resume{owner, some, {}, name};
    case 2:
      return entry::Abandon{next, "why"};
    case 3:
      return entry::Retire{owner, {some}};
    case 4:
      return entry::Finish{owner, static_cast<entry::Finish::Outcome>(pick(3)), 1, name};
    case 5:
      return entry::Register{name, pick(2) == 0};
    case 6:
      return entry::Unregister{name};
    case 7:
      return entry::Pin{name, some, "reader", 1s};
    case 8:
      return entry::Unpin{name};
    case 9:
      return entry::Score{name, some, metrics};
    case 10:
      return entry::Publish{.id = next, .uses = {some.folder() + "/" + name}};
    default:
      return entry::Publish{next, "hash", 7, 2, 1, metrics};
  }
}

// Two writers take turns in bursts, so that each also writes summaries after skipping ahead.
TEST_F(LogTest, SummariesGiveTheStateOfAFullReplay) {
  int packs = 0;
  for (int seed = 0; seed < 6; ++seed) {
    use_bucket();
    start_job();
    std::mt19937_64 random(seed);
    std::array<RunLog, 2> writers{{{store, env}, {store, env}}};
    RunState replayed;
    for (int burst = 0; burst < 16; ++burst) {
      RunLog& log = writers.at(burst % 2);
      for (auto left = random() % 140; left > 0; --left) {
        log.append([&](const RunState& state) {
          while (true) {
            entry::Change change = random_change(state, random, seed * 8);
            if (!state.forbids(change)) return change;
          }
        });
      }
      while (replayed.sequence < log.refresh().sequence) {
        const LogEntry entry = decode_entry(content(entry_key(replayed.sequence + 1)), "it");
        packs += static_cast<int>(entry.summary && !entry.summary->state);
        replayed.apply(entry.record);
      }
      const RunState opened = read_state();
      ASSERT_EQ(encode_summary(opened), encode_summary(replayed)) << "seed " << seed;
      ASSERT_EQ(encode_summary(log.state()), encode_summary(replayed)) << "seed " << seed;
      ASSERT_EQ(opened.used_files, replayed.used_files) << "seed " << seed;
    }
  }
  EXPECT_GT(packs, 20);
}

TEST_F(LogTest, AHundredThousandCheckpointsOpenInAHundredRequests) {
  use_bucket();
  env.random = std::mt19937_64(1);
  Job& job = start_job();
  const auto counted = std::make_shared<FaultyStore>(store);
  RunLog lagging(counted, env);
  lagging.refresh();

  // The second is the longest tail after the longest chain.
  for (const std::int64_t length : {98'303, 100'031}) {
    fill(job, length);
    RunLog log(counted, env);
    counted->requests = 0;
    EXPECT_EQ(std::ssize(log.refresh().checkpoints), length - 1);
    EXPECT_LE(std::exchange(counted->requests, 0), 100);
    log.refresh();
    EXPECT_EQ(counted->requests, 1);
  }
  counted->requests = 0;
  EXPECT_EQ(lagging.refresh().sequence, 100'031);
  EXPECT_LE(counted->requests, 130);

  std::uint64_t bytes = 0;
  for (const ListItem& item : store->list("log", {})) bytes += item.size;
  EXPECT_LT(bytes, 100'031 * 4 * content(entry_key(100'031)).size());

  job.collect();
  fill(job, 100'032);
  job.store->before = [](const Call& call) { EXPECT_NE(call.verb, "list"); };
  job.collect();
}

}  // namespace
}  // namespace stepwell::test
