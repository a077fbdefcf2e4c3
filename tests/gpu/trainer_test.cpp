#include "models/trainer.h"

#include <cmath>
#include <map>
#include <random>

#include "tests/gpu/caller.h"
#include "tests/models/files.h"
#include "tests/transport/reference_sum.h"

namespace stepwell::models {
namespace {

constexpr Device kFirstGpu{Device::Kind::kCuda, 0};
constexpr int kSamples = 23;

Dataset random_data(int width, bool bytes) {
  std::mt19937 random(3);
  std::vector<float> floats(static_cast<std::size_t>(kSamples) * width);
  std::string pixels;
  for (float& value : floats) {
    pixels += static_cast<char>(random());
    value = std::uniform_real_distribution<float>(-1, 1)(random);
  }
  std::string labels;
  for (int i = 0; i < kSamples; ++i) labels += static_cast<char>(i % 3);
  const std::string rows = "(" + std::to_string(kSamples) + ",";
  return dataset_of(
      npy(bytes ? "|u1" : "<f4", rows + std::to_string(width) + ")", bytes ? pixels : raw(floats)),
      npy("|u1", rows + ")", labels));
}

double relative_distance(std::span<const float> found, std::span<const float> expected) {
  double difference = 0;
  double size = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    difference += std::pow(found[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(difference / size);
}

// The same model, data and batches on both.
struct Twins {
  Twins(const Shape& widths, bool bytes, int lanes, const OptimizerOptions& optimizer = {})
      : data(random_data(static_cast<int>(widths.front()), bytes)),
        batches(hold_out(kSamples, 0, 1).train, 10, lanes, 1),
        model(widths, 1, 1),
        cpu(data, batches, model, optimizer),
        gpu(make_gpu_trainer(kFirstGpu, data, batches, model, optimizer)),
        gradient(caller.put(std::vector<float>(cpu.gradient_count())), cpu.gradient_count()) {
    caller.wait();
    caller.stream = nullptr;
  }

  std::vector<float> read_gradient() { return caller.read(gradient.data(), gradient.size()); }

  test::Caller caller{kFirstGpu};
  Dataset data;
  Batches batches;
  Mlp model;
  Trainer cpu;
  std::unique_ptr<StepTrainer> gpu;
  std::span<float> gradient;
};

// The last step of an epoch has 3 samples, so some lanes are empty.
void expect_agreement(Twins& twins, int steps) {
  for (std::int64_t step = 0; step < steps; ++step) {
    std::vector<float> expected(twins.gradient.size());
    for (int lane = 0; lane < twins.batches.lanes(); ++lane) {
      twins.cpu.compute(step, {lane, expected, lane > 0});
      twins.gpu->compute(step, {lane, twins.gradient, lane > 0}, {});
    }
    EXPECT_LT(relative_distance(twins.read_gradient(), expected), 1e-4) << "step " << step;
    EXPECT_NEAR(twins.gpu->update(step, twins.gradient), twins.cpu.update(step, expected), 1e-4);
  }
  for (const auto tensors : {&StepTrainer::parameters, &StepTrainer::state}) {
    const std::vector<NamedTensor> expected = (twins.cpu.*tensors)();
    const std::vector<NamedTensor> found = (*twins.gpu.*tensors)();
    ASSERT_EQ(found.size(), expected.size());
    for (std::size_t i = 0; i < found.size(); ++i) {
      ASSERT_EQ(found[i].name, expected[i].name);
      ASSERT_EQ(found[i].view.shape, expected[i].view.shape);
      if (found[i].view.dtype != DType::kF32) continue;
      const auto count = static_cast<std::size_t>(element_count(found[i].view.shape));
      EXPECT_LT(relative_distance(twins.caller.read(found[i].view.data, count),
                                  {static_cast<float*>(expected[i].view.data), count}),
                1e-3)
          << found[i].name;
    }
  }
}

TEST(GpuTrainer, AgreesWithTheCpu) {
  const OptimizerOptions adamw{.lr = 0.01, .weight_decay = 0.1, .warmup_steps = 2};
  const OptimizerOptions sgd{
      .kind = OptimizerOptions::Kind::kSgd, .lr = 0.1, .clip_norm = 0.05, .nesterov = true};
  for (const int lanes : {1, 4, 70}) {
    for (const OptimizerOptions& optimizer : {adamw, sgd}) {
      SCOPED_TRACE(std::to_string(lanes) + " lanes");
      Twins twins({13, 9, 17, 3}, optimizer.nesterov, lanes, optimizer);
      expect_agreement(twins, 7);
    }
  }
}

TEST(GpuTrainer, ALargeModelHandsEachLayerOverWhenItIsFinal) {
  Twins twins({1700, 1600, 3}, true, 2, {.kind = OptimizerOptions::Kind::kSgd, .clip_norm = 0.1});
  for (const bool accumulate : {false, true}) {
    std::map<std::size_t, std::vector<float>> handed_over;
    twins.gpu->compute(0, {1, twins.gradient, accumulate},
                       [&](std::size_t from) { handed_over[from] = twins.read_gradient(); });
    const std::vector<float> last = twins.read_gradient();
    EXPECT_EQ(handed_over.size(), 2U);
    for (const auto& [from, then] : handed_over) {
      EXPECT_TRUE(test::same_bits(std::span(then).subspan(from), std::span(last).subspan(from)));
    }
  }
  expect_agreement(twins, 1);
}

TEST(GpuTrainer, ALaneHasTheSameBitsWhicheverOthersARankComputes) {
  Twins all({13, 9, 3}, false, 70);
  std::vector<std::vector<float>> expected;
  for (int lane = 0; lane < 70; ++lane) {
    all.gpu->compute(0, {lane, all.gradient, false}, {});
    expected.push_back(all.read_gradient());
  }
  Twins some({13, 9, 3}, false, 70);
  for (const int lane : {69, 6, 62}) {
    some.gpu->compute(0, {lane, some.gradient, false}, {});
    EXPECT_GT(expected[lane].back(), 0);
    EXPECT_TRUE(test::same_bits(some.read_gradient(), expected[lane])) << lane;
  }
}

}  // namespace
}  // namespace stepwell::models
