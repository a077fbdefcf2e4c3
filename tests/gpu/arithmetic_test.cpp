// The functions that the GPU's kernels are made of, run on the host.
#include <cmath>
#include <deque>
#include <numeric>

#include "device/mlp_kernels.h"
#include "models/batches.h"
#include "tests/transport/reference_sum.h"
#include "transport/gpu/tree_passes.h"

namespace stepwell {
namespace {

TEST(Arithmetic, TreePassesGiveTheTreeFromAnyTiling) {
  constexpr std::size_t kCount = 16;
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const int lanes = 1 + static_cast<int>(random() % (seed % 10 == 0 ? 700 : 40));
    const LaneSplit split =
        test::random_split(random, 1 + static_cast<int>(random() % lanes), lanes);
    std::deque<std::vector<float>> sums;
    std::vector<TreePart> parts;
    for (std::size_t rank = 0; rank + 1 < split.size(); ++rank) {
      for (const LaneRange node : subtrees_within(lanes, {split[rank], split[rank + 1]})) {
        sums.push_back(test::tree_sum(0, node.begin, node.size(), kCount));
        parts.push_back({node, sums.back().data()});
      }
    }
    std::ranges::shuffle(parts, random);
    std::vector<float> sum(kCount);
    for (const AddTree& pass : tree_passes({0, lanes}, parts, sum.data())) {
      for (std::size_t i = 0; i < kCount; ++i) pass(i);
    }
    ASSERT_TRUE(test::same_bits(sum, test::tree_sum(0, 0, lanes, kCount))) << "seed " << seed;
  }
}

TEST(Arithmetic, AbsentInputsKeepTheSignOfZero) {
  for (const float zero : {0.0F, -0.0F}) {
    float sum = 1;
    AddTree{{nullptr, &zero}, &sum}(0);
    EXPECT_TRUE(test::same_bits({&sum, 1}, {&zero, 1}));
  }
}

float by_definition(int bits, int fraction_bits) {
  const int top = (1 << (15 - fraction_bits)) - 1;
  const int exponent = (bits >> fraction_bits) & top;
  const int fraction = bits & ((1 << fraction_bits) - 1);
  const double size = exponent == top
                          ? (fraction == 0 ? INFINITY : NAN)
                          : std::ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0),
                                       std::max(exponent, 1) - (top / 2) - fraction_bits);
  return static_cast<float>(bits >= 0x8000 ? -size : size);
}

TEST(Arithmetic, EverySixteenBitValueIsWidenedExactly) {
  for (const bool bf16 : {false, true}) {
    for (int bits = 0; bits <= 0xffff; ++bits) {
      const auto narrow = static_cast<std::uint16_t>(bits);
      const float expected = by_definition(bits, bf16 ? 7 : 10);
      float found = 0;
      Widen{&narrow, &found, bf16}(0);
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(found)
                                       : test::same_bits({&found, 1}, {&expected, 1}))
          << bits << (bf16 ? " as bf16" : " as fp16");
    }
  }
}

TEST(Arithmetic, RowsHoldTheSamplesOfTheCpusLanes) {
  std::vector<std::uint32_t> all(103);
  std::iota(all.begin(), all.end(), 0U);
  for (const int lanes : {1, 3, 8, 70}) {
    models::Batches batches(all, 50, lanes, 1);
    const std::size_t rows_per_lane = (50 + lanes - 1) / lanes;
    for (std::int64_t step = 0; step < 4; ++step) {
      const auto batch =
          batches.epoch_order(step).subspan(batches.batch_begin(step), batches.batch_size(step));
      // A group may reach past the last lane.
      for (int lane = 0; lane <= lanes; ++lane) {
        const LaneRows rows{batch.size(), static_cast<std::size_t>(lanes),
                            static_cast<std::size_t>(lane), rows_per_lane};
        std::vector<std::uint32_t> found;
        for (std::size_t row = 0; row < rows_per_lane; ++row) {
          if (rows.place(row) < batch.size()) found.push_back(batch[rows.place(row)]);
        }
        EXPECT_TRUE(
            std::ranges::equal(found, lane < lanes ? batches.lane(step, lane) : models::Samples()));
      }
    }
  }
}

TEST(Arithmetic, CrossEntropyMatchesWorkedValuesAtHugeLogits) {
  const std::vector<float> logits{1000, 1000 + std::log(3.0F)};
  const std::int32_t label = 0;
  const std::uint32_t sample = 0;
  std::vector<float> slopes(2);
  float loss = 0;
  CrossEntropy{logits.data(), &label, &sample, {1, 1, 0, 1}, 2, slopes.data(), &loss}(0);
  EXPECT_NEAR(loss, std::log(4.0), 1e-4);
  EXPECT_NEAR(slopes[0], -0.75, 1e-4);
  EXPECT_NEAR(slopes[1], 0.75, 1e-4);
}

}  // namespace
}  // namespace stepwell
