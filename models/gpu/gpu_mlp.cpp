#include "models/gpu/gpu_mlp.h"

#include <algorithm>

#include "device/uploader.h"

namespace stepwell::models {
namespace {

// As many lanes as a GPU computes in about the time that launching their kernels takes. It must
// follow from the run's identity alone.
int group_for(std::size_t parameters, int rows_per_lane, int lanes) {
  constexpr double kFlops = 1e9;
  const double lane_flops = 6.0 * static_cast<double>(parameters) * std::max(rows_per_lane, 32);
  return static_cast<int>(std::clamp<double>(kFlops / lane_flops, 1, std::min(lanes, 64)));
}

GpuBuffer uploaded(const Gpu& gpu, std::span<const std::byte> bytes, std::string_view what) {
  GpuBuffer buffer(gpu, bytes.size(), what);
  Uploader(gpu, std::min<std::size_t>(bytes.size(), 8 * kMiB), nullptr)
      .upload(bytes, buffer.data());
  return buffer;
}

}  // namespace

GpuMlp::GpuMlp(const Gpu& gpu, Mlp& model, const Dataset& data, std::int64_t batch, int lanes)
    : gpu_(gpu),
      count_(model.parameters().size()),
      lanes_(lanes),
      rows_per_lane_(static_cast<int>(divide_up(batch, lanes))),
      group_(group_for(count_, rows_per_lane_, lanes)),
      blas_(gpu),
      data_is_bytes_(!data.bytes().empty()) {
  gpu.load_kernels();
  data_ = uploaded(gpu, data_is_bytes_ ? data.bytes() : std::as_bytes(data.floats()),
                   "the training data");
  labels_ = uploaded(gpu, std::as_bytes(data.labels()), "the training data");
  parameters_ = uploaded(gpu, std::as_bytes(model.parameters()), "the model (model.hidden)");
  inputs_ = matrix(data.width());
  losses_ = matrix(1);

  const std::vector<NamedTensor> tensors = model.tensors(model.parameters());
  const auto offset_of = [&](const NamedTensor& tensor) {
    return static_cast<std::size_t>(static_cast<float*>(tensor.view.data) -
                                    model.parameters().data());
  };
  for (std::size_t i = 0; i < tensors.size(); i += 2) {
    const Shape& shape = tensors[i].view.shape;
    layers_.push_back({static_cast<int>(shape[1]), static_cast<int>(shape[0]),
                       offset_of(tensors[i]), offset_of(tensors[i + 1]), matrix(shape[0]),
                       matrix(shape[0])});
  }
}

std::size_t GpuMlp::values(std::int64_t width) const {
  return static_cast<std::size_t>(width * group_ * rows_per_lane_);
}

GpuBuffer GpuMlp::matrix(std::int64_t width) const {
  return {gpu_, values(width) * sizeof(float), "a lane's activations (train.batch / train.lanes)"};
}

const float* GpuMlp::input_of(std::size_t layer) const {
  return layer == 0 ? inputs_.data() : layers_[layer - 1].output.data();
}

void GpuMlp::forward(Samples batch, const LaneRows& rows) {
  const int width = layers_.front().in;
  gpu_.launch(GatherRows{data_is_bytes_ ? data_.data<std::uint8_t>() : nullptr,
                         data_is_bytes_ ? nullptr : data_.data(), batch.data(), rows,
                         static_cast<std::size_t>(width), inputs_.data()},
              values(width), nullptr);
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    const Layer& layer = layers_[i];
    blas_.multiply({.a = input_of(i),
                    .b = parameters_.data() + layer.weight,
                    .c = layer.output.data(),
                    .rows = group_ * rows_per_lane_,
                    .columns = layer.out,
                    .depth = layer.in,
                    .b_transposed = true});
    gpu_.launch(AddBias{layer.output.data(), parameters_.data() + layer.bias,
                        static_cast<std::size_t>(layer.out), i + 1 < layers_.size()},
                values(layer.out), nullptr);
  }
  const Layer& last = layers_.back();
  gpu_.launch(CrossEntropy{last.output.data(), labels_.data<std::int32_t>(), batch.data(), rows,
                           static_cast<std::size_t>(last.out), last.slope.data(), losses_.data()},
              values(1), nullptr);
}

void GpuMlp::gradients(Samples batch, int first_lane, float* out, std::size_t stride,
                       const Ready& ready) {
  const LaneRows rows{batch.size(), static_cast<std::size_t>(lanes_),
                      static_cast<std::size_t>(first_lane),
                      static_cast<std::size_t>(rows_per_lane_)};
  const auto sum_columns = [&](const GpuBuffer& of, std::size_t width, std::size_t offset) {
    gpu_.launch(SumColumns{of.data(), width, rows.rows_per_lane, out + offset, stride},
                width * group_, nullptr);
  };
  forward(batch, rows);
  sum_columns(losses_, 1, count_);
  for (std::size_t i = layers_.size(); i-- > 0;) {
    const Layer& layer = layers_[i];
    sum_columns(layer.slope, layer.out, layer.bias);
    blas_.multiply({.a = layer.slope.data(),
                    .b = input_of(i),
                    .c = out + layer.weight,
                    .rows = layer.out,
                    .columns = layer.in,
                    .depth = rows_per_lane_,
                    .a_transposed = true,
                    .batches = group_,
                    .c_stride = static_cast<std::int64_t>(stride)});
    if (ready) ready(layer.weight);
    if (i == 0) break;
    const Layer& below = layers_[i - 1];
    blas_.multiply({.a = layer.slope.data(),
                    .b = parameters_.data() + layer.weight,
                    .c = below.slope.data(),
                    .rows = group_ * rows_per_lane_,
                    .columns = layer.in,
                    .depth = layer.out});
    gpu_.launch(ReluBackward{below.output.data(), below.slope.data()}, values(layer.in), nullptr);
  }
}

}  // namespace stepwell::models
