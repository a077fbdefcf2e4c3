#pragma once

#include <cstddef>
#include <cstdint>

#include "device/host_device.h"
#include "device/update_rules.h"

// The built-in model's kernels around its matrix products. Matrices have a row for each sample.
// Every sum is made by one item in a fixed order, so the bits never depend on how a GPU schedules
// its threads.
namespace stepwell {

// Which sample each row holds. Every lane has the same number of rows, and may leave some empty.
struct LaneRows {
  std::size_t batch;  // samples in all lanes
  std::size_t lanes;
  std::size_t first_lane;
  std::size_t rows_per_lane;

  // The sample's place in the batch, or `batch` for an empty row.
  [[nodiscard]] STEPWELL_HOST_DEVICE std::size_t place(std::size_t row) const {
    const std::size_t lane = first_lane + row / rows_per_lane;
    const std::size_t found = batch * lane / lanes + row % rows_per_lane;
    return lane < lanes && found < batch * (lane + 1) / lanes ? found : batch;
  }
};

// An item is a value of `out`.
struct GatherRows {
  static constexpr const char* kName = "GatherRows";

  const std::uint8_t* bytes;  // the data set, unless it is in `floats`
  const float* floats;
  const std::uint32_t* samples;
  LaneRows rows;
  std::size_t width;
  float* out;

  STEPWELL_HOST_DEVICE void operator()(std::size_t i) const {
    const std::size_t place = rows.place(i / width);
    if (place == rows.batch) {
      out[i] = 0;
      return;
    }
    const std::size_t at = samples[place] * width + i % width;
    out[i] = bytes != nullptr ? static_cast<float>(bytes[at]) / 255.0F : floats[at];
  }
};

struct AddBias {
  static constexpr const char* kName = "AddBias";

  float* values;
  const float* bias;
  std::size_t width;
  bool relu;

  STEPWELL_HOST_DEVICE void operator()(std::size_t i) const {
    const float sum = values[i] + bias[i % width];
    values[i] = relu && sum < 0 ? 0 : sum;
  }
};

// An item is a row. An empty one gets no loss and no slope, so it adds nothing to any gradient.
struct CrossEntropy {
  static constexpr const char* kName = "CrossEntropy";

  const float* logits;
  const std::int32_t* labels;
  const std::uint32_t* samples;
  LaneRows rows;
  std::size_t classes;
  float* slopes;
  float* losses;

  STEPWELL_HOST_DEVICE void operator()(std::size_t row) const {
    const float* const logit = logits + row * classes;
    float* const slope = slopes + row * classes;
    const std::size_t place = rows.place(row);
    if (place == rows.batch) {
      for (std::size_t c = 0; c < classes; ++c) slope[c] = 0;
      losses[row] = 0;
      return;
    }
    float top = logit[0];
    for (std::size_t c = 1; c < classes; ++c) top = logit[c] > top ? logit[c] : top;
    float sum = 0;
    for (std::size_t c = 0; c < classes; ++c) {
      slope[c] = expf(logit[c] - top);
      sum += slope[c];
    }
    for (std::size_t c = 0; c < classes; ++c) slope[c] /= sum;
    const std::int32_t label = labels[samples[place]];
    slope[label] -= 1;
    losses[row] = logf(sum) + (top - logit[label]);
  }
};

// An item is one column of one lane.
struct SumColumns {
  static constexpr const char* kName = "SumColumns";

  const float* values;
  std::size_t width;
  std::size_t rows_per_lane;
  float* sums;
  std::size_t lane_stride;  // in `sums`

  STEPWELL_HOST_DEVICE void operator()(std::size_t i) const {
    const std::size_t lane = i / width;
    const float* const column = values + lane * rows_per_lane * width + i % width;
    float sum = 0;
    for (std::size_t row = 0; row < rows_per_lane; ++row) sum += column[row * width];
    sums[lane * lane_stride + i % width] = sum;
  }
};

struct ReluBackward {
  static constexpr const char* kName = "ReluBackward";

  const float* activations;
  float* slopes;

  STEPWELL_HOST_DEVICE void operator()(std::size_t i) const {
    slopes[i] = activations[i] > 0 ? slopes[i] : 0;
  }
};

// An item is one of kWays interleaved partial sums.
struct SumSquares {
  static constexpr const char* kName = "SumSquares";
  static constexpr std::size_t kWays = 8192;

  const float* values;
  std::size_t count;
  double* sums;

  STEPWELL_HOST_DEVICE void operator()(std::size_t way) const {
    double sum = 0;
    for (std::size_t i = way; i < count; i += kWays) {
      sum += static_cast<double>(values[i]) * values[i];
    }
    sums[way] = sum;
  }
};

struct SgdUpdate {
  static constexpr const char* kName = "SgdUpdate";

  SgdStep step;
  float* weights;
  const float* gradient;
  float* velocity;

  STEPWELL_HOST_DEVICE void operator()(std::size_t i) const {
    step.apply(weights[i], gradient[i], velocity[i]);
  }
};

struct AdamwUpdate {
  static constexpr const char* kName = "AdamwUpdate";

  AdamwStep step;
  float* weights;
  const float* gradient;
  float* mean;
  float* square;

  STEPWELL_HOST_DEVICE void operator()(std::size_t i) const {
    step.apply(weights[i], gradient[i], mean[i], square[i]);
  }
};

}  // namespace stepwell
