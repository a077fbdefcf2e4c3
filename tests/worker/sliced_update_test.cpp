#include <atomic>

#include "tests/transport/reference_sum.h"
#include "tests/worker/ranks.h"

namespace stepwell::test {
namespace {

// Momentum over two tensors, and after them in the gradient a value that is only summed.
class SlicedUpdateTest : public RunTest {
 protected:
  static constexpr std::size_t kWeights = 450'001;  // several buckets on 3 hosts
  static constexpr std::size_t kFirstTensor = 1001;
  static constexpr int kLanes = 5;

  struct State {
    std::vector<float> weights = std::vector<float>(kWeights);
    std::vector<float> momentum = std::vector<float>(kWeights);

    void update(std::size_t begin, std::span<const float> sum) {
      for (std::size_t i = begin; i < begin + sum.size(); ++i) {
        momentum[i] = (momentum[i] / 2) + sum[i - begin];
        weights[i] -= momentum[i];
      }
    }

    std::vector<TensorTarget> moments() {
      constexpr auto kRest = static_cast<std::int64_t>(kWeights - kFirstTensor);
      return {{"first", {momentum.data(), DType::kF32, {7, kFirstTensor / 7}}},
              {"rest", {&momentum[kFirstTensor], DType::kF32, {kRest}}}};
    }
  };

  SlicedUpdateTest() { options.gradients = {.count = kWeights + 1, .lanes = kLanes}; }

  static std::vector<float> sum_at(std::int64_t step) {
    return tree_sum(static_cast<int>(step), 0, kLanes, kWeights + 1);
  }

  static State expected_after(std::int64_t steps) {
    State state;
    for (std::int64_t step = 0; step < steps; ++step) {
      const std::vector<float> sum = sum_at(step);
      state.update(0, std::span(sum).first(kWeights));
    }
    return state;
  }

  // Returns how many elements all ranks together updated.
  std::size_t train(int ranks, std::int64_t steps) {
    options.steps = steps;
    std::atomic<std::size_t> updated = 0;
    const State expected = expected_after(steps);
    job(ranks, [&](Run& run, int /*rank*/) {
      State state;
      run.track("weights", view_of(state.weights), {.guarded = true});
      run.track("first", state.moments()[0].into, {.sliced_from = 0, .guarded = true});
      run.track("rest", state.moments()[1].into, {.sliced_from = kFirstTensor, .guarded = true});
      for (run.start(); run.keep_going(); run.end_step()) {
        while (const auto lane = run.next_lane()) {
          for (std::size_t i = 0; i <= kWeights; ++i) {
            lane->gradient[i] += lane_value(static_cast<int>(run.step()), lane->index, i);
          }
        }
        const auto rest = run.reduce_and_update(state.weights, [&](std::size_t begin, auto sum) {
          state.update(begin, sum);
          updated += sum.size();
        });
        EXPECT_TRUE(same_bits(rest, std::vector{sum_at(run.step()).back()}));
      }
      run.finish();
      EXPECT_TRUE(same_bits(state.weights, expected.weights));
    });
    return updated;
  }

  void expect_stored(std::int64_t step) {
    State stored;
    Checkpoint checkpoint = RunReader(options.location).open(std::to_string(step));
    checkpoint.read(stored.moments());
    checkpoint.read({{"weights", view_of(stored.weights)}});
    const State expected = expected_after(step);
    EXPECT_TRUE(same_bits(stored.momentum, expected.momentum)) << "step " << step;
    EXPECT_TRUE(same_bits(stored.weights, expected.weights)) << "step " << step;
  }
};

TEST_F(SlicedUpdateTest, RanksShareTheWorkAndAnyRankCountResumesWithTheSameBits) {
  options.checkpoint.every_steps = 1;
  EXPECT_EQ(train(3, 2), 2 * kWeights);
  EXPECT_EQ(train(2, 4), 2 * kWeights);
  EXPECT_EQ(train(1, 5), kWeights);
  EXPECT_EQ(train(4, 6), kWeights);
  for (std::int64_t step = 1; step <= 6; ++step) expect_stored(step);
}

TEST_F(SlicedUpdateTest, EveryRankUpdatesEverythingIfNotAllOfThemSave) {
  options.checkpoint.shards = 1;
  EXPECT_EQ(train(2, 2), 4 * kWeights);
  expect_stored(2);
}

// Taken for traffic, which an uneven split doubles, this update would cost more than any move
// saves.
TEST_F(SlicedUpdateTest, ASlowUpdateDoesNotKeepLanesOnASlowRank) {
  using namespace std::chrono_literals;
  options.gradients = {.count = kWeights, .lanes = 8};
  options.steps = 60;
  std::atomic<bool> moved = false;
  job(2, [&](Run& run, int rank) {
    std::vector<float> weights(kWeights);
    run.track("weights", view_of(weights));
    for (run.start(); run.keep_going(); run.end_step()) {
      int lanes = 0;
      for (; run.next_lane(); ++lanes) std::this_thread::sleep_for(rank == 0 ? 1ms : 80ms);
      if (lanes > 4 && !moved.exchange(true)) run.request_stop();
      std::size_t updated = 0;
      run.reduce_and_update(weights, [&](std::size_t /*begin*/, std::span<const float> sum) {
        if (std::exchange(updated, updated + sum.size()) == 0) std::this_thread::sleep_for(300ms);
      });
      EXPECT_LT(updated, kWeights);
    }
    run.finish();
  });
  EXPECT_TRUE(moved) << log;
}

TEST_F(SlicedUpdateTest, RefusesWhatDoesNotFitTheGradient) {
  job(1, [](Run& run, int /*rank*/) {
    std::vector<float> values(kWeights + 2);
    const auto refused = [&](const char* words, const TrackOptions& how) {
      return throws(ErrorCode::kInvalid, {words},
                    [&] { run.track("state", {values.data(), DType::kF32, {2}}, how); });
    };
    EXPECT_TRUE(refused("past the gradient's end", {.sliced_from = kWeights}));
    EXPECT_TRUE(refused("past the gradient's end", {.sliced_from = SIZE_MAX}));
    EXPECT_TRUE(refused("cannot be sliced", {.per_rank = OnResize::kReset, .sliced_from = 0}));
    run.track("weights", view_of(values));
    run.start();
    const auto update = [&] { run.reduce_and_update(values, {}); };
    EXPECT_TRUE(throws(ErrorCode::kInvalid, {"next_lane()"}, update));
    while (run.next_lane()) continue;
    EXPECT_TRUE(throws(ErrorCode::kInvalid, {"more weights"}, update));
    EXPECT_TRUE(
        throws(ErrorCode::kInvalid, {"before its lanes are summed"}, [&] { run.end_step(); }));
    (void)run.reduce();
    run.finish();
  });
}

}  // namespace
}  // namespace stepwell::test
