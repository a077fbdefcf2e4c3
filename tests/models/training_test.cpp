#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "base/random.h"
#include "models/trainer.h"
#include "tests/models/files.h"

namespace stepwell::models {
namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::Pointwise;
using Kind = OptimizerOptions::Kind;

std::vector<float> noise(std::int64_t count, std::uint64_t seed) {
  Random random(seed, Random::Use::kWeights);
  std::vector<float> values(static_cast<std::size_t>(count));
  for (float& value : values) value = random.symmetric();
  return values;
}

// The label says which of the first three features is largest.
Dataset toy_data(int samples, int width) {
  const std::vector<float> inputs = noise(samples * width, 7);
  std::string labels;
  for (auto row = inputs.begin(); row != inputs.end(); row += width) {
    labels += static_cast<char>(std::max_element(row, row + 3) - row);
  }
  const std::string rows = "(" + std::to_string(samples) + ",";
  return dataset_of(npy("<f4", rows + std::to_string(width) + ")", raw(inputs)),
                    npy("|u1", rows + ")", labels));
}

std::vector<std::uint32_t> first(std::size_t count) {
  std::vector<std::uint32_t> samples(count);
  std::iota(samples.begin(), samples.end(), 0U);
  return samples;
}

float at(const Matrix& m, std::int64_t row, std::int64_t column) {
  return m.data[m.transposed ? column * m.rows + row : row * m.columns + column];
}

TEST(Matmul, MatchesTheDefinitionAtAwkwardShapes) {
  constexpr std::array<std::int64_t, 12> kSizes{1, 2, 3, 10, 15, 16, 17, 33, 64, 65, 130, 1100};
  std::mt19937 random(1);
  Matmul matmul(1);
  for (int round = 0; round < 300; ++round) {
    const auto pick = [&] { return kSizes.at(random() % kSizes.size()); };
    const std::int64_t m = pick(), k = pick(), n = pick();
    const std::vector<float> left = noise(m * k, 1), right = noise(k * n, 2);
    const Matrix a{left.data(), m, k, round % 3 == 1};
    const Matrix b{right.data(), k, n, round % 3 == 2};
    std::vector<float> product(static_cast<std::size_t>(m * n), NAN);
    matmul.multiply(a, b, product.data());
    for (std::int64_t i = m * n - 1; i >= 0; i -= 1 + m * n / 300) {
      double expected = 0;
      for (std::int64_t j = 0; j < k; ++j) expected += at(a, i / n, j) * at(b, j, i % n);
      ASSERT_NEAR(product[static_cast<std::size_t>(i)], expected, 1e-3)
          << m << " x " << k << " x " << n << ", layout " << round % 3;
    }
  }
}

TEST(Mlp, NamesAndLaysOutTensorsAsTorchDoes) {
  Mlp model({4, 5, 3}, 1, 1);
  std::vector<std::tuple<std::string, Shape, std::ptrdiff_t>> found;
  for (const auto& [name, view] : model.tensors(model.parameters())) {
    found.emplace_back(name, view.shape,
                       static_cast<float*>(view.data) - model.parameters().data());
  }
  EXPECT_THAT(
      found,
      ElementsAre(std::tuple("0.weight", Shape{5, 4}, 0), std::tuple("0.bias", Shape{5}, 20),
                  std::tuple("2.weight", Shape{3, 5}, 25), std::tuple("2.bias", Shape{3}, 40)));
}

TEST(Mlp, ScoresAWorkedExample) {
  const Dataset data =
      dataset_of(npy("<f4", "(2, 2)", raw<float>({1, 2, 3, -1})), npy("|u1", "(2,)", "\1\1"));
  Mlp model({2, 2, 2}, 1, 1);
  // The hidden layer gives (0, 3) and (4, 0), and the logits are (0.5, 3) and (4.5, 0).
  std::ranges::copy(std::vector<float>{1, -1, 0, 1, 0, 1, 1, 0, 0, 1, 0.5, 0},
                    model.parameters().begin());
  const Score score = model.score(data, first(2));
  EXPECT_NEAR(score.loss, (0.0788897 + 4.5110477) / 2, 1e-6);
  EXPECT_EQ(score.accuracy, 0.5);
}

TEST(Mlp, GradientMatchesFiniteDifferences) {
  const Dataset data = toy_data(19, 6);
  for (const Shape& widths : {Shape{6, 3}, Shape{6, 17, 5, 3}}) {
    for (const std::size_t count : {1, 19}) {
      Mlp model(widths, 3, 1);
      const std::vector<std::uint32_t> samples = first(count);
      const auto loss = [&] {
        return model.score(data, samples).loss * static_cast<double>(count);
      };
      std::vector<float> gradient(model.parameters().size(), NAN);
      const double middle = model.loss(data, samples);
      model.backward(gradient);
      EXPECT_NEAR(middle, loss(), 1e-5);
      for (std::size_t i = 0; i < gradient.size(); ++i) {
        constexpr float kStep = 5e-4F;
        float& weight = model.parameters()[i];
        const float before = std::exchange(weight, weight + kStep);
        const double above = loss();
        weight = before - kStep;
        const double below = loss();
        weight = before;
        EXPECT_NEAR(gradient[i], (above - below) / (2 * kStep), 2e-3) << i << " of " << count;
      }
    }
  }
}

TEST(Mlp, RefusesAnAbsurdSize) {
  EXPECT_TRUE(test::throws(ErrorCode::kInvalid, {"model.hidden"},
                           [] { Mlp({784, 1'000'000, 1'000'000, 10}, 1, 1); }));
}

// Two steps from the weights (1, -2), with the mean gradients (0.3, -0.4) and (0.1, 0.2).
std::vector<float> after_two_steps(const OptimizerOptions& options) {
  std::vector<float> weights{1, -2};
  Optimizer optimizer(options, 2);
  optimizer.update(0, weights, std::vector{3.0F, -4.0F}, 10);
  optimizer.update(1, weights, std::vector{0.2F, 0.4F}, 2);
  return weights;
}

auto near(float a, float b) { return Pointwise(FloatNear(2e-6F), std::vector{a, b}); }

TEST(Optimizer, SgdMatchesWorkedValues) {
  EXPECT_THAT(after_two_steps({.kind = Kind::kSgd, .lr = 0.1}), near(0.933F, -1.944F));
  EXPECT_THAT(after_two_steps({.kind = Kind::kSgd, .lr = 0.1, .nesterov = true}),
              near(0.8997F, -1.9296F));
  EXPECT_THAT(after_two_steps({.kind = Kind::kSgd, .lr = 0.1, .weight_decay = 0.5}),
              near(0.792F, -1.661F));
}

TEST(Optimizer, AdamwMatchesWorkedValues) {
  // After the second step the corrected means are (0.037, -0.016) / 0.19, and the corrected squares
  // (0.09991, 0.19984) / 1.999.
  EXPECT_THAT(after_two_steps({.lr = 0.1}), near(0.8128936F, -1.8733663F));
  EXPECT_THAT(after_two_steps({.lr = 0.1, .weight_decay = 0.5}), near(0.7203936F, -1.6833663F));
}

TEST(Optimizer, AdamwThatStartsLateCorrectsItsBiasFromThere) {
  std::vector<float> weights{1, -2};
  Optimizer({.lr = 0.1}, 2).update(5000, weights, std::vector{3.0F, -4.0F}, 10);
  EXPECT_THAT(weights, near(0.9F, -1.9F));
}

TEST(Optimizer, ClipsOnlyAGradientThatIsTooLong) {
  // The first gradient has the norm 0.5 and is halved; the second has 0.22.
  EXPECT_THAT(after_two_steps({.kind = Kind::kSgd, .lr = 1, .clip_norm = 0.25, .momentum = 0}),
              near(0.75F, -2));
  std::vector<float> values(100);
  std::iota(values.begin(), values.end(), 1.0F);
  EXPECT_EQ(sum_of_squares(values), 338'350);
}

TEST(Schedule, WarmsUpThenFollowsACosine) {
  const OptimizerOptions options{.lr = 1, .warmup_steps = 4, .decay_end = 16, .min_lr = 0.2};
  for (const auto& [step, lr] :
       {std::pair{0, 0.25}, {3, 1}, {4, 1}, {8, 0.8}, {10, 0.6}, {16, 0.2}, {99, 0.2}}) {
    EXPECT_NEAR(learning_rate(options, step), lr, 1e-12) << step;
  }
  EXPECT_EQ(learning_rate({.lr = 0.5}, 1'000'000), 0.5);
}

TEST(FlushDenormals, LastsForItsScope) {
  const volatile float tiny = 1e-30F;
  {
    const FlushDenormals flush;
    EXPECT_EQ(std::bit_cast<std::uint32_t>(tiny * 1e-10F), 0U);
  }
  EXPECT_NE(std::bit_cast<std::uint32_t>(tiny * 1e-10F), 0U);
}

std::vector<std::uint32_t> epoch_of(Batches& batches, int lanes, std::int64_t epoch) {
  std::vector<std::uint32_t> seen;
  for (std::int64_t i = 0; i < batches.steps_per_epoch(); ++i) {
    for (int lane = 0; lane < lanes; ++lane) {
      std::ranges::copy(batches.lane(epoch * batches.steps_per_epoch() + i, lane),
                        std::back_inserter(seen));
    }
  }
  return seen;
}

TEST(Batches, EachEpochHasEverySampleOnceInANewOrder) {
  Batches batches(first(103), 25, 7, 1);
  EXPECT_EQ(batches.steps_per_epoch(), 5);
  EXPECT_EQ(batches.batch_size(3), 25);
  EXPECT_EQ(batches.batch_size(9), 3);
  const std::vector<std::uint32_t> later = epoch_of(batches, 7, 3);
  EXPECT_THAT(later, testing::UnorderedElementsAreArray(first(103)));
  EXPECT_NE(epoch_of(batches, 7, 0), later);
  EXPECT_EQ(epoch_of(batches, 7, 3), later);
  Batches reseeded(first(103), 25, 7, 2);
  EXPECT_NE(epoch_of(reseeded, 7, 3), later);
}

// A run that resumes under a newer stepwell must meet the same samples.
TEST(Batches, TheOrderNeverChanges) {
  Batches batches(first(8), 8, 1, 1);
  EXPECT_THAT(epoch_of(batches, 1, 2), ElementsAre(7, 3, 1, 5, 0, 2, 4, 6));
  EXPECT_THAT(hold_out(10, 0.3, 1).validation, ElementsAre(7, 6, 1));
}

TEST(HoldOut, SplitsTheSamples) {
  Split split = hold_out(50, 0.1, 1);
  EXPECT_EQ(split.validation.size(), 5U);
  EXPECT_NE(split.validation, hold_out(50, 0.1, 2).validation);
  std::ranges::copy(split.validation, std::back_inserter(split.train));
  EXPECT_THAT(split.train, testing::UnorderedElementsAreArray(first(50)));
  EXPECT_TRUE(hold_out(50, 0, 1).validation.empty());
  EXPECT_EQ(hold_out(50, 1e-6, 1).validation.size(), 1U);
  EXPECT_TRUE(
      test::throws(ErrorCode::kInvalid, {"data.validation"}, [] { return hold_out(2, 0.9, 1); }));
}

TEST(Trainer, ALaneHasTheSameBitsAtAnyAlignmentAndAfterAnyOtherLane) {
  const Dataset data = toy_data(200, 100);
  for (const int batch : {4, 70, 128}) {
    Batches batches(first(200), batch, 4, 1);
    Mlp model({100, 48, 21, 3}, 1, 1);
    Trainer trainer(data, batches, model, {});
    std::vector<float> expected(trainer.gradient_count());
    trainer.compute(0, {1, expected, false});
    for (std::size_t shift = 0; shift < 16; ++shift) {
      Floats memory(expected.size() + shift, NAN);
      const std::span<float> gradient = std::span(memory).subspan(shift);
      trainer.compute(static_cast<std::int64_t>(shift), {2, gradient, false});
      trainer.compute(0, {1, gradient, false});
      ASSERT_TRUE(std::ranges::equal(gradient, expected)) << batch << " shifted by " << shift;
    }
    std::vector<float> sum = noise(std::ssize(expected), 1);
    std::ranges::transform(sum, expected, expected.begin(), std::plus());
    trainer.compute(0, {1, sum, true});
    EXPECT_EQ(sum, expected);
  }
}

// Returns the weights, and the last step's loss after them.
std::vector<float> train(const Dataset& data, int batch, int lanes, int steps,
                         const OptimizerOptions& options) {
  Batches batches(first(static_cast<std::size_t>(data.size())), batch, lanes, 1);
  Mlp model({data.width(), 16, 3}, 1, 1);
  Trainer trainer(data, batches, model, options);
  std::vector<float> sum(trainer.gradient_count(), NAN);
  double loss = 0;
  for (int step = 0; step < steps; ++step) {
    for (int lane = 0; lane < lanes; ++lane) trainer.compute(step, {lane, sum, lane > 0});
    loss = trainer.update(step, sum);
  }
  std::vector<float> result(model.parameters().begin(), model.parameters().end());
  result.push_back(static_cast<float>(loss));
  return result;
}

TEST(Trainer, WeighsAShortBatchWithEmptyLanesByItsSamples) {
  const Dataset data = toy_data(5, 4);
  const OptimizerOptions sgd{.kind = Kind::kSgd, .lr = 0.5};
  EXPECT_THAT(train(data, 64, 8, 3, sgd), Pointwise(FloatNear(1e-5F), train(data, 5, 1, 3, sgd)));
}

TEST(Trainer, LearnsWithBothOptimizers) {
  const Dataset data = toy_data(300, 4);
  EXPECT_GT(train(data, 50, 3, 1, {}).back(), 0.9);
  EXPECT_LT(train(data, 50, 3, 300, {.lr = 0.02}).back(), 0.15);
  EXPECT_LT(train(data, 50, 3, 300, {.kind = Kind::kSgd, .lr = 0.1}).back(), 0.15);
}

TEST(Trainer, StopsWhenTheLossIsNotFinite) {
  EXPECT_TRUE(test::throws(ErrorCode::kFailed, {"diverged", "optimizer.lr"}, [] {
    return train(toy_data(20, 4), 10, 2, 50, {.kind = Kind::kSgd, .lr = 1e30});
  }));
}

}  // namespace
}  // namespace stepwell::models
