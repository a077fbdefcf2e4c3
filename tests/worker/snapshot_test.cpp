#include <cmath>
#include <random>

#include "tests/support/helpers.h"
#include "worker/saving/nan_scan.h"
#include "worker/saving/replica_sample.h"
#include "worker/saving/spread.h"

namespace stepwell {
namespace {

TEST(Spread, CoversEveryElementOnceKeepsModelTensorsWholeAndLevelsTheLoad) {
  std::vector<std::byte> memory(8 * kMiB);
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    TrackedState state;
    const int slots = 1 + static_cast<int>(random() % 9);
    std::uint64_t total = 0;
    for (auto i = random() % 20; i > 0; --i) {
      const bool model = random() % 3 == 0;
      const DType dtype = std::array{DType::kF32, DType::kF6E2M3, DType::kU8}.at(random() % 3);
      const Shape shape{4, static_cast<std::int64_t>(random() % (model ? 5'000 : 500'000))};
      state.add(std::to_string(i), {memory.data(), dtype, shape},
                {.section = model ? Section::kModel : Section::kState}, 0);
      total += byte_size(dtype, shape);
    }
    std::map<const Tracked*, std::vector<Region>> regions;
    for (const auto& shares : spread(state.all(), slots)) {
      std::uint64_t load = 0;
      for (const Share& share : shares) {
        regions[share.tensor].emplace_back(share.range);
        load += bytes_of(share).size();
      }
      EXPECT_LE(load, (total / static_cast<std::uint64_t>(slots)) + (96 * kKiB)) << "seed " << seed;
    }
    ASSERT_EQ(regions.size(), state.all().size()) << "seed " << seed;
    for (const auto& [tensor, pieces] : regions) {
      EXPECT_NO_THROW(check_tiling(tensor->spec, pieces)) << "seed " << seed;
      EXPECT_TRUE(tensor->spec.section == Section::kState || pieces.size() == 1) << "seed " << seed;
    }
  }
}

TEST(ReplicaSample, ReachesEveryByteInTurnOrAtOnceOnRequest) {
  std::vector<std::byte> memory((20 * kMiB) + 3);
  TrackedState state;
  state.add("big", {memory.data(), DType::kU8, {static_cast<std::int64_t>(memory.size())}}, {}, 0);
  const auto turns_that_notice = [&](bool everything, std::size_t byte) {
    const ReplicaSample sample(state.all(), 2, {.compare_all = everything});
    int turns = 0;
    for (std::uint64_t turn = 10; turn < 16; ++turn) {
      const auto before = sample.hashes(turn);
      memory[byte] ^= std::byte{1};
      if (sample.hashes(turn) != before) ++turns;
    }
    return turns;
  };
  for (const std::size_t byte : {std::size_t{0}, memory.size() / 2, memory.size() - 1}) {
    EXPECT_EQ(turns_that_notice(false, byte), 1);
    EXPECT_EQ(turns_that_notice(true, byte), 6);
  }
}

template <typename T>
bool has_nan(DType dtype, T last) {
  std::vector<T> values(77);
  values.back() = last;
  return contains_nan(dtype, std::as_bytes(std::span(values)));
}

TEST(NanScan, TellsNanFromInfinityInEveryFloatType) {
  EXPECT_TRUE(has_nan<float>(DType::kF32, -NAN));
  EXPECT_FALSE(has_nan<float>(DType::kF32, -INFINITY));
  EXPECT_TRUE(has_nan<double>(DType::kF64, NAN));
  EXPECT_FALSE(has_nan<double>(DType::kF64, INFINITY));
  EXPECT_TRUE(has_nan<std::uint16_t>(DType::kBF16, 0x7F81));
  EXPECT_FALSE(has_nan<std::uint16_t>(DType::kBF16, 0xFF80));
  EXPECT_TRUE(has_nan<std::uint16_t>(DType::kF16, 0xFC01));
  EXPECT_FALSE(has_nan<std::uint16_t>(DType::kF16, 0x7C00));
  EXPECT_TRUE(has_nan<std::uint8_t>(DType::kF8E4M3, 0xFF));
  EXPECT_FALSE(has_nan<std::uint8_t>(DType::kF8E4M3, 0x7E));
  EXPECT_TRUE(has_nan<std::uint8_t>(DType::kF8E5M2, 0x7D));
  EXPECT_TRUE(has_nan<std::uint8_t>(DType::kF8E5M2Fnuz, 0x80));
  EXPECT_TRUE(has_nan<std::uint8_t>(DType::kF8E8M0, 0xFF));
  EXPECT_FALSE(has_nan<float>(DType::kI32, NAN));
}

}  // namespace
}  // namespace stepwell
