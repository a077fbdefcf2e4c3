#include <stepwell/run.h>

#include "storage/run/curves/history.h"
#include "storage/run/curves/job_record.h"
#include "storage/run/curves/score_curves.h"
#include "storage/run/curves/training_curves.h"
#include "tests/log/fixture.h"
#include "worker/curves/pace_meter.h"

namespace stepwell::test {
namespace {

using Points = std::vector<std::pair<std::int64_t, double>>;
using Plot = std::map<std::string, Points>;

enum class Loader { kByRestarts, kByCurve };

// TensorBoard's two ways of reading a folder; the end-to-end tests run the real ones.
Plot load(Store& store, std::string_view folder, Loader loader) {
  Plot plot;
  const auto drop_from = [](Points& points, std::int64_t step) {
    std::erase_if(points, [&](const auto& point) { return point.first >= step; });
  };
  std::string writer;
  for (const EventFile& file : list_event_files(store, folder)) {
    if (std::exchange(writer, file.source.token) != writer && loader == Loader::kByRestarts) {
      for (auto& [name, points] : plot) drop_from(points, file.source.from);
    }
    for (const CurveRow& row : read_rows(store, file)) {
      for (const auto& [name, value] : row.values) {
        if (loader == Loader::kByCurve) drop_from(plot[name], row.step);
        plot[name].emplace_back(row.step, value);
      }
    }
  }
  std::erase_if(plot, [](const auto& curve) { return curve.second.empty(); });
  return plot;
}

class Curves : public RunFixture {};

TEST_F(Curves, AnyHistoryOfResumesAndRollbacksShowsTheWayThatLedHere) {
  for (unsigned seed = 1; seed <= 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    use_bucket();
    std::vector<std::pair<CheckpointId, Plot>> saved;
    for (int job = 1; job <= 6; ++job) {
      const std::string owner = fmt::format("{:08x}", random());
      std::optional<CheckpointId> resumed;
      Plot expected;
      if (!saved.empty()) {
        const auto& [id, plot] = random() % 2 == 0 ? saved.back() : saved[random() % saved.size()];
        resumed = id;
        expected = plot;
      }
      TrainingCurves curves(store, env, job, owner, resumed);
      std::vector<CurveRow> rows;
      const auto log = [&](std::int64_t step, const std::string& name) {
        rows.push_back({step, 0, {{name, job}}});
        Points& points = expected[name];
        if (!points.empty() && points.back().first == step) points.pop_back();
        points.emplace_back(step, job);
      };
      std::int64_t step = resumed ? resumed->step : 0;
      if (!resumed) log(0, "rare");
      if (seed % 2 == 0) log(step, "loss");
      for (auto left = 1 + (random() % 20); left > 0; --left) {
        log(++step, "loss");
        if (step % 7 == 0) log(step, "rare");
        if (random() % 4 == 0) saved.emplace_back(CheckpointId{step, owner}, expected);
        if (random() % 3 == 0) curves.write(rows);
        clock->advance(400ms);
      }
      curves.write(rows);
      ASSERT_EQ(load(*store, kTrainingFolder, Loader::kByRestarts), expected);
      ASSERT_EQ(load(*store, kTrainingFolder, Loader::kByCurve), expected);
    }
  }
  EXPECT_EQ(said("left out"), 0);
}

TEST_F(Curves, AFailedWriteLosesNothingAndALatePointIsReported) {
  const auto faulty = std::make_shared<FaultyStore>(store);
  faulty->before = [](const Call& call) {
    if (call.writes()) throw Error(ErrorCode::kNoSpace, "full");
  };
  TrainingCurves curves(faulty, env, 1, "0000000a", std::nullopt);
  std::vector<CurveRow> rows{{5, 0, {{"loss", 1}}}};
  EXPECT_TRUE(throws(ErrorCode::kNoSpace, {}, [&] { curves.write(rows); }));
  faulty->before = nullptr;
  rows.push_back({4, 0, {{"loss", 2}, {"other", 2}}});
  rows.push_back({6, 0, {{"loss", 3}}});
  curves.write(rows);
  EXPECT_EQ(load(*store, kTrainingFolder, Loader::kByRestarts),
            (Plot{{"loss", {{5, 1}, {6, 3}}}, {"other", {{4, 2}}}}));
  EXPECT_EQ(said("'loss' was logged for step 4"), 1);
}

TEST_F(Curves, ScoresComeOutInOrderWhoeverGivesThemWhenever) {
  for (unsigned seed = 1; seed <= 10; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    use_bucket();
    Job& job = start_job();
    std::vector<CheckpointId> ids;
    ids.reserve(8);
    for (int step = 1; step <= 8; ++step) ids.push_back(job.save(step));
    std::ranges::shuffle(ids, random);
    const std::string place = score_folder("val");
    std::vector<ScoreCurves> evaluators(2, ScoreCurves(store, env, place));
    Points expected;
    for (const CheckpointId& id : ids) {
      const auto value = static_cast<double>(id.step);
      job.log.append(entry::Score{"val", id, {{"accuracy", value}}});
      evaluators[random() % 2].update(job.log);
      if (id.step < 8 && random() % 2 == 0) job.log.append(entry::Retire{job.owner, {id}});
      expected.emplace_back(id.step, value);
      std::ranges::sort(expected);
      ASSERT_EQ(load(*store, place, Loader::kByRestarts)["accuracy"], expected);
      ASSERT_EQ(load(*store, place, Loader::kByCurve)["accuracy"], expected);
    }
  }
}

TEST(EventFile, DamageAnywhereLosesOnlyWhatFollowsIt) {
  std::string file;
  std::vector<std::size_t> ends;
  for (int step = 0; step < 3; ++step) {
    append_row(file, {step, 1000, {{"loss", step}}});
    ends.push_back(file.size());
  }
  for (std::size_t at = 0; at < file.size(); ++at) {
    const auto whole = std::ranges::upper_bound(ends, at) - ends.begin();
    std::string flipped = file;
    flipped[at] ^= 0x10;
    EXPECT_EQ(std::ssize(decode_rows(flipped)), whole);
    EXPECT_EQ(std::ssize(decode_rows(file.substr(0, at))), whole);
  }
}

TEST(JobRecord, ACrashCostsAllSinceTheLastCheckpointAndAStopCostsNothing) {
  JobRecord earlier{.job = {.process = "process 1 on a",
                            .last_seen_unix_ms = 100'000,
                            .end = RunHistory::Job::End::kRunning},
                    .training_unix_ms = 10'000,
                    .time = {.total = 100s}};
  const auto after = [&](std::int64_t saved_unix_ms, std::int64_t began_unix_ms) {
    JobRecord next{.job = {.began_unix_ms = began_unix_ms}};
    inherit(next, earlier, {.unix_ms = saved_unix_ms});
    return next;
  };
  const JobRecord after_crash = after(70'000, 120'000);
  EXPECT_EQ(after_crash.time.total, 120s);
  EXPECT_EQ(after_crash.time.lost_to_restarts, 50s);
  EXPECT_THAT(after_crash.last_error, HasSubstr("process 1 on a was killed"));
  // An earlier job's checkpoint: the time before this one trained has been counted already.
  EXPECT_EQ(after(0, 120'000).time.lost_to_restarts, 110s);

  earlier.job.end = RunHistory::Job::End::kStopped;
  const JobRecord after_stop = after(99'000, 9'000'000);
  EXPECT_EQ(after_stop.time.total, 100s);
  EXPECT_EQ(after_stop.time.lost_to_restarts, 0s);
  EXPECT_EQ(after_stop.time.restarts, 1);
}

TEST(PaceMeter, KeepsTheSlowestOfManyRanksAndSlowsDownInAStall) {
  constexpr int kRanks = 2000;
  const Instant start;
  const Membership members(kRanks, {}, start);
  PaceMeter meter(kRanks, 500, start);
  for (int rank = 0; rank < kRanks; ++rank) {
    const Pace pace{.steps = 10, .lane_time = rank == kRanks - 1 ? 900ms : 300ms};
    meter.observe(rank, {{.step = 510}, pace}, start + 1s);
  }
  Heartbeat beat;
  meter.describe(members, start + 1s, beat);
  ASSERT_EQ(beat.ranks.size(), kMaxRanksInHeartbeat);
  EXPECT_EQ(beat.ranks.back().rank, kRanks - 1);
  EXPECT_EQ(beat.ranks.back().work_time, Duration(90ms));
  EXPECT_EQ(beat.ranks.back().step_time, Duration(100ms));

  Heartbeat stalled;
  meter.describe(members, start + 60s, stalled);
  EXPECT_GT(stalled.ranks.back().step_time, Duration(5s));
}

TEST(PaceMeter, LeavesOutTheStepsOfAnImport) {
  const Instant start;
  PaceMeter meter(1, 0, start);
  meter.observe(0, {{.step = 5000}, {}}, start + 1s);
  meter.observe(0, {{.step = 5002}, {}}, start + 2s);
  Heartbeat beat;
  meter.describe(Membership(1, {}, start), start + 2s, beat);
  EXPECT_EQ(beat.step_time, Duration(500ms));
  EXPECT_EQ(beat.ranks.front().step_time, Duration(500ms));
}

TEST_F(Curves, LogRefusesBadInputAndTheRunGoesOn) {
  float weight = 0;
  stepwell::Run run(Group::from_launcher(), {.location = location, .log = sink});
  run.track("weight", {&weight, DType::kF32, {1}});
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"start()"}, [&] { run.log({{"loss", 1}}); }));
  run.start();
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"name"}, [&] { run.log({{"", 1}}); }));
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"UTF-8"}, [&] { run.log({{"\xff", 1}}); }));
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"0 or more"}, [&] { run.log({{"loss", 1}}, -1); }));
  run.log({{"loss", 0.5}}, 3);
  run.set_metric("loss", 9);
  run.set_metric("accuracy", 0.25);
  run.save(4);
  run.finish();

  Plot plot;
  for (const Curve& curve : read_history(location).curves) {
    for (const Curve::Point& at : curve.points) plot[curve.name].emplace_back(at.step, at.value);
  }
  EXPECT_EQ(plot, (Plot{{"accuracy", {{4, 0.25}}}, {"loss", {{3, 0.5}}}}));
}

}  // namespace
}  // namespace stepwell::test
