#include <fmt/core.h>
#include <stepwell/reader.h>

#include <numeric>

#include "tests/worker/ranks.h"
#include "worker/tracked_state.h"

namespace stepwell::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

class LayoutTest : public RunTest {
 protected:
  // A body that tracks and then saves once, at step 0.
  static Body saving(const std::function<void(Run&, int, std::vector<float>&)>& track) {
    return [track](Run& run, int rank) {
      std::vector<float> values(4, 1);
      track(run, rank, values);
      run.start();
      run.finish();
    };
  }

  std::vector<float> stored(const std::string& name, std::size_t size) {
    std::vector<float> values(size);
    RunReader(options.location).open().read({{name, view_of(values)}});
    return values;
  }

  std::uintmax_t model_file_size(int rank, int ranks) {
    const std::filesystem::path saved = RunReader(options.location).list().back().path;
    return file_size(saved / fmt::format("model-{:05}-of-{:05}.safetensors", rank + 1, ranks));
  }
};

// Two shards of eight tensors, each held by two ranks.
void track_hybrid(stepwell::Run& run, int rank, std::vector<float>& values) {
  constexpr std::int64_t kHalf = 10'000;
  values.assign(8 * kHalf, static_cast<float>(rank % 2));
  for (int i = 0; i < 8; ++i) {
    run.track(fmt::format("w{}", i), {&values[i * kHalf], DType::kF32, {kHalf}},
              {.part = {{{2 * kHalf}, {rank % 2 * kHalf}}}});
  }
}

TEST_F(LayoutTest, HoldersOfTheSameBoxesShareTheSaving) {
  job(4, saving(track_hybrid));
  for (int rank = 0; rank < 4; ++rank) EXPECT_EQ(model_file_size(rank, 4) / 40'000, 4);
  const std::vector<float> whole = stored("w3", 20'000);
  EXPECT_EQ(std::accumulate(whole.begin(), whole.end(), 0.0), 10'000);
}

TEST_F(LayoutTest, HoldersOfTheSameBoxAreCompared) {
  const Body drifted = saving([](Run& run, int rank, std::vector<float>& values) {
    track_hybrid(run, rank, values);
    if (rank == 3) values[55'555] = 7;
  });
  EXPECT_TRUE(throws(ErrorCode::kMismatch,
                     {"rank 3 (", "and rank 1 hold different values of 'w5'."},
                     [&] { job(4, drifted); }));
  EXPECT_TRUE(RunReader(options.location).list().empty());
}

TEST_F(LayoutTest, HoldersThatMayDifferSaveTheLowestOnesValues) {
  job(4, saving([](Run& run, int rank, std::vector<float>& values) {
        values.assign(4, static_cast<float>(rank));
        for (const char* name : {"mean", "variance"}) {
          if (rank > 0) run.track(name, view_of(values), {.subset = true, .may_differ = true});
        }
        run.track("unshared", view_of(values), {.part = {{{4}, {0}, rank == 2}}});
      }));
  EXPECT_THAT(stored("mean", 4), Each(1));
  EXPECT_THAT(stored("variance", 4), Each(1));
  EXPECT_THAT(stored("unshared", 4), Each(2));
}

TEST_F(LayoutTest, DifferingNamesMustBeDeclared) {
  const auto stages = [](bool subset) {
    return saving([=](Run& run, int rank, std::vector<float>& values) {
      run.track(fmt::format("stage{}", rank), view_of(values), {.subset = subset});
    });
  };
  EXPECT_TRUE(throws(ErrorCode::kMismatch, {"the ranks disagree", "track those as a subset"},
                     [&] { job(2, stages(false)); }));
  job(2, stages(true));
  EXPECT_TRUE(
      exists(RunReader(options.location).open().local_folder() / "model.safetensors.index.json"));
}

TEST_F(LayoutTest, RefusesLayoutsThatDoNotAddUpBeforeAnythingIsWritten) {
  const auto refused = [&](ErrorCode code, std::string_view words, const auto& track) {
    return throws(code, {words}, [&] { job(2, saving(track)); });
  };
  EXPECT_TRUE(refused(ErrorCode::kMismatch, "as F32 [4] in the model, in a subset, but rank 1",
                      [](Run& run, int rank, auto& values) {
                        run.track("w", view_of(values, {4 - rank}), {.subset = true});
                      }));
  EXPECT_TRUE(refused(ErrorCode::kMismatch, "under the same name, with the same aliases",
                      [](Run& run, int rank, auto& values) {
                        run.track(rank == 0 ? "embed" : "head", view_of(values),
                                  {.aliases = {rank == 0 ? "head" : "embed"}, .subset = true});
                      }));
  EXPECT_TRUE(
      refused(ErrorCode::kInvalid, "overlap at element [2]", [](Run& run, int rank, auto& values) {
        run.track("w", view_of(values), {.part = {{{6}, {2 * rank}}}});
      }));
  EXPECT_TRUE(refused(ErrorCode::kInvalid, "leave a gap", [](Run& run, int, auto& values) {
    run.track("w", view_of(values, {0}), {.part = {{{6}, {0}}}});
  }));
  EXPECT_FALSE(std::filesystem::exists(options.location));
}

TEST_F(LayoutTest, StagesShareATiedTensorAndResumeAsOneModel) {
  const auto stages = [](float last_stages_copy) {
    return saving([=](Run& run, int rank, std::vector<float>& values) {
      values = {rank == 2 ? last_stages_copy : 5, static_cast<float>(rank)};
      const TrackOptions tied{.aliases = {"head"}, .subset = true};
      if (rank != 1) run.track("embed", view_of(values, {1}), tied);
      run.track(fmt::format("layer{}", rank), {&values[1], DType::kF32, {}}, {.subset = true});
    });
  };
  EXPECT_TRUE(throws(ErrorCode::kMismatch,
                     {"rank 2 (", "and rank 0 hold different values of 'embed'"},
                     [&] { job(3, stages(6)); }));
  job(3, stages(5));
  job(1, [](Run& run, int /*rank*/) {
    std::vector<float> values(4);
    for (int i = 0; i < 3; ++i) run.track(fmt::format("layer{}", i), {&values[i], DType::kF32, {}});
    run.track("head", {&values[3], DType::kF32, {1}});
    run.start();
    EXPECT_THAT(values, ElementsAre(0, 1, 2, 5));
    run.finish();
  });
}

TEST_F(LayoutTest, AStoredNameThatNoRankHoldsIsAnError) {
  const auto stages = [](int first) {
    return saving([=](Run& run, int rank, std::vector<float>& values) {
      run.track(fmt::format("stage{}", first + rank), view_of(values), {.subset = true});
      run.track(fmt::format("random{}", rank), view_of(values),
                {.per_rank = OnResize::kKeepOwn, .subset = true});
    });
  };
  job(3, stages(0));
  job(3, stages(0));
  EXPECT_TRUE(throws(ErrorCode::kMismatch,
                     {"fit this job:\n  'stage2' is only in the checkpoint\nUse"},
                     [&] { job(2, stages(0)); }));
  options.allow_change = true;
  job(3, stages(1));
  EXPECT_THAT(log, HasSubstr("'stage3' is not in the checkpoint; 'stage0' is only in the"));
}

TEST_F(LayoutTest, AStageGainsStateAtASaveOfItsOwnChoosing) {
  job(4, [](Run& run, int rank) {
    std::vector<float> values(4, static_cast<float>(rank % 2));
    run.track(fmt::format("stage{}", rank % 2), view_of(values), {.subset = true});
    run.before_save([&] {
      if (run.step() == 2 && rank % 2 == 1) run.track("late", view_of(values), {.subset = true});
    });
    run.start();
    for (const int step : {1, 2, 3}) run.save(step);
    run.finish();
  });
  EXPECT_THAT(stored("late", 4), Each(1));
}

TEST_F(LayoutTest, SharedBoxesThatMoveOnSomeRanksCostOneSave) {
  job(3, [](Run& run, int rank) {
    std::vector<float> values{0, 1};
    const auto track = [&] {
      const std::int64_t at = rank < 2 ? rank : run.step() % 2;
      run.untrack_all();
      run.track("w", {&values[at], DType::kF32, {1}}, {.part = {{{2}, {at}}}});
    };
    track();
    run.before_save(track);
    run.start();
    run.save(1);
    EXPECT_TRUE(throws(ErrorCode::kFailed, {"rank 2", "have moved"}, [&] { run.wait(); }));
    for (const int step : {3, 4, 5}) {
      run.save(step);
      run.wait();
    }
    run.finish();
  });
  EXPECT_THAT(stored("w", 2), ElementsAre(0, 1));
}

TEST(TrackedState, TakesFurtherBoxesOnlyOfTheSameTensor) {
  std::vector<float> values(2);
  TrackedState state;
  const auto add = [&](std::int64_t size, std::int64_t start) {
    state.add("w", view_of(values), {.part = {{{size}, {start}}}}, 0);
  };
  add(8, 4);
  add(8, 0);
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"each box once"}, [&] { add(8, 4); }));
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"global shape"}, [&] { add(9, 2); }));
  EXPECT_TRUE(
      throws(ErrorCode::kInvalid, {"twice"}, [&] { state.add("w", view_of(values), {}, 0); }));
  EXPECT_EQ(state.all().size(), 2);
}

}  // namespace
}  // namespace stepwell::test
