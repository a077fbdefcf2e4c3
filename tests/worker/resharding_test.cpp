// Draws a model, and saves and resumes it in one random layout after another.
#include <fmt/core.h>
#include <stepwell/reader.h>

#include <fstream>
#include <list>
#include <numeric>
#include <random>

#include "storage/run/checkpoint/manifest.h"
#include "tests/worker/ranks.h"

namespace stepwell::test {
namespace {

constexpr int kFineRows = 128;

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : random_(seed) {}
  int below(std::int64_t end) {
    return static_cast<int>(random_() % static_cast<std::uint64_t>(end));
  }

 private:
  std::mt19937_64 random_;
};

struct DrawnTensor {
  enum class How { kReplicated, kParts, kSubset };

  std::string name;
  Shape shape;
  How how = How::kReplicated;
  std::vector<std::vector<Box>> boxes{};  // by rank
};

// As torch.chunk cuts: the last parts may be short or empty.
std::vector<Box> chunks(const std::vector<Box>& boxes, std::size_t axis, std::int64_t count) {
  std::vector<Box> parts;
  for (const Box& box : boxes) {
    const std::int64_t size = (box.extent[axis] + count - 1) / count;
    for (std::int64_t i = 0; i < count; ++i) {
      Box& part = parts.emplace_back(box);
      const std::int64_t skipped = std::min(i * size, box.extent[axis]);
      part.start[axis] += skipped;
      part.extent[axis] = std::min(size, box.extent[axis] - skipped);
    }
  }
  return parts;
}

// Boxes go to their holders in turn, as in a mesh with strides, or else at random.
void draw_layout(DrawnTensor& tensor, int ranks, Dice& dice) {
  tensor.how = static_cast<DrawnTensor::How>(dice.below(3));
  std::vector<Box> boxes{{Shape(tensor.shape.size()), tensor.shape}};
  tensor.boxes.assign(ranks,
                      tensor.how == DrawnTensor::How::kReplicated ? boxes : std::vector<Box>());
  if (tensor.how == DrawnTensor::How::kReplicated) return;
  if (tensor.shape.empty()) tensor.how = DrawnTensor::How::kSubset;
  for (int cuts = tensor.shape.empty() ? 0 : dice.below(4); cuts > 0; --cuts) {
    boxes = chunks(boxes, dice.below(std::ssize(tensor.shape)), 1 + dice.below(4));
  }
  const bool regular = dice.below(3) > 0;
  const int replicas = 1 + dice.below(ranks);
  const int shards = ranks / replicas;
  for (int i = 0; i < std::ssize(boxes); ++i) {
    const int first = regular ? i % shards : dice.below(ranks);
    for (int holder = regular ? replicas : 1 + dice.below(replicas); holder-- > 0;) {
      tensor.boxes[(first + (holder * shards)) % ranks].push_back(boxes[i]);
    }
  }
  for (std::vector<Box>& own : tensor.boxes) {
    if (own.empty() && tensor.how == DrawnTensor::How::kParts) {
      own.push_back({Shape(tensor.shape.size()), Shape(tensor.shape.size())});
    }
  }
}

// Each element tells its tensor, its place in that, and the step.
std::vector<std::int32_t> values_of(const DrawnTensor& tensor, const Box& box, std::int64_t step) {
  std::vector<std::int32_t> values{
      static_cast<std::int32_t>((step * 1000) + std::stoi(tensor.name))};
  for (std::size_t d = 0; d < tensor.shape.size(); ++d) {
    std::vector<std::int32_t> longer;
    for (const std::int64_t outer : values) {
      for (std::int64_t i = 0; i < box.extent[d]; ++i) {
        longer.push_back(static_cast<std::int32_t>((outer * tensor.shape[d]) + box.start[d] + i));
      }
    }
    values = std::move(longer);
  }
  return values;
}

void resume_and_save(stepwell::Run& run, int rank, const std::vector<DrawnTensor>& model,
                     std::int64_t expected_step) {
  std::list<std::tuple<const DrawnTensor&, const Box&, std::vector<std::int32_t>>> held;
  for (const DrawnTensor& tensor : model) {
    for (const Box& box : tensor.boxes[rank]) {
      auto& values = get<2>(held.emplace_back(tensor, box, element_count(box.extent)));
      TrackOptions how{
          .section = std::stoi(tensor.name) % 2 == 0 ? Section::kModel : Section::kState,
          .subset = tensor.how == DrawnTensor::How::kSubset};
      if (tensor.how != DrawnTensor::How::kReplicated) how.part = {tensor.shape, box.start};
      run.track(tensor.name, {values.data(), DType::kI32, box.extent}, how);
    }
  }
  const std::int64_t step = run.start();
  EXPECT_EQ(step, expected_step);
  for (auto& [tensor, box, values] : held) {
    EXPECT_TRUE(step == 0 || values == values_of(tensor, box, step)) << tensor.name;
    std::ranges::copy(values_of(tensor, box, step + 1), values.begin());
  }
  run.save(step + 1);
  run.finish();
}

// Tensors in so many rows that the checkpoint has format 2.
void add_finely_cut(std::vector<DrawnTensor>& model) {
  for (int i = 0; i < 130; ++i) model.push_back({std::to_string(model.size()), {kFineRows, 1}});
}

void cut_finely(DrawnTensor& tensor, int ranks) {
  tensor.how = DrawnTensor::How::kSubset;
  tensor.boxes.assign(ranks, {});
  for (int row = 0; row < kFineRows; ++row) tensor.boxes[row % ranks].push_back({{row, 0}, {1, 1}});
}

int format_of_newest(const std::string& location) {
  std::ifstream file(RunReader(location).list().back().path + "/manifest.json");
  const std::string text(std::istreambuf_iterator<char>(file), {});
  return text.at(text.find("\"format\":") + 9) - '0';
}

TEST_F(RunTest, AnyLayoutResumesInAnyOther) {
  for (std::uint64_t seed = 0; seed < 12 && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Dice dice(seed);
    options.location = folder.path() / std::to_string(seed);
    std::vector<DrawnTensor> model(24);
    for (std::size_t i = 0; i < model.size(); ++i) {
      model[i] = {std::to_string(i), Shape(dice.below(4))};
      for (std::int64_t& size : model[i].shape) size = dice.below(12);
      if (i > 0 && dice.below(2) == 0) model[i].shape = model[i - 1].shape;
    }
    if (seed < 3) add_finely_cut(model);
    options.checkpoint.shards = seed == 2 ? 1 : 0;
    for (std::int64_t step = 0; step < 4; ++step) {
      const bool fine = seed < 3 && step != 2;
      const int ranks = 1 + dice.below(6);
      // Few seeds for many tensors, so that some are cut alike.
      const int seeds = dice.below(1000);
      for (DrawnTensor& tensor : model) {
        Dice own(seeds + dice.below(5));
        draw_layout(tensor, ranks, own);
        if (fine && tensor.shape == Shape{kFineRows, 1}) cut_finely(tensor, ranks);
      }
      job(ranks, [&](Run& run, int rank) { resume_and_save(run, rank, model, step); });
      EXPECT_EQ(format_of_newest(options.location), fine ? 2 : 1);
    }
    EXPECT_TRUE(RunReader(options.location).verify().problems.empty());
  }
}

}  // namespace
}  // namespace stepwell::test
