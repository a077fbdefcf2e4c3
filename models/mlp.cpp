#include "models/mlp.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/random.h"

namespace stepwell::models {
namespace {

std::size_t to_size(std::int64_t count) { return static_cast<std::size_t>(count); }

}  // namespace

Mlp::Mlp(const std::vector<std::int64_t>& widths, std::uint64_t seed, int threads)
    : matmul_(threads) {
  std::int64_t count = 0;
  for (std::size_t i = 1; i < widths.size(); ++i) {
    const std::int64_t in = widths[i - 1];
    const std::int64_t out = widths[i];
    if (in + 1 > (kMaxParameters - count) / out) {
      throw invalid(
          "layers of the widths {} have more than {} parameters; make model.hidden smaller", widths,
          kMaxParameters);
    }
    layers_.push_back({in, out, to_size(count), to_size(count + out * in)});
    count += out * (in + 1);
  }

  // As torch.nn.Linear does it: uniform within 1 / sqrt(inputs).
  parameters_.reserve(to_size(count));
  Random random(seed, Random::Use::kWeights);
  for (const Layer& layer : layers_) {
    const float bound = 1 / std::sqrt(static_cast<float>(layer.in));
    std::generate_n(std::back_inserter(parameters_), layer.out * (layer.in + 1),
                    [&] { return bound * random.symmetric(); });
  }
}

std::vector<NamedTensor> Mlp::tensors(std::span<float> values) const {
  std::vector<NamedTensor> tensors;
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    const Layer& layer = layers_[i];
    tensors.push_back({fmt::format("{}.weight", 2 * i),
                       {&values[layer.weight], DType::kF32, {layer.out, layer.in}}});
    tensors.push_back(
        {fmt::format("{}.bias", 2 * i), {&values[layer.bias], DType::kF32, {layer.out}}});
  }
  return tensors;
}

float Mlp::loss(const Dataset& data, Samples samples) {
  if (samples.empty()) inputs_.clear();
  return samples.empty() ? 0 : static_cast<float>(forward(data, samples).loss);
}

void Mlp::backward(std::span<float> gradient, const Ready& ready) {
  const std::int64_t count = std::ssize(inputs_) / layers_.front().in;
  if (count == 0) {
    std::ranges::fill(gradient, 0.0F);
    return;
  }
  for (std::size_t i = layers_.size(); i-- > 0;) {
    const Layer& layer = layers_[i];
    const Matrix slope{layer.slope.data(), layer.out, count};
    matmul_.multiply(slope, input_of(i, count).transpose(), &gradient[layer.weight]);
    sum_rows(slope.data, to_size(count), gradient.subspan(layer.bias, to_size(layer.out)));
    if (ready) ready(layer.weight);
    if (i > 0) {
      Layer& below = layers_[i - 1];
      matmul_.multiply(weight_of(layer).transpose(), slope, below.slope.data());
      relu_backward(below.output.data(), below.slope);
    }
  }
}

Score Mlp::score(const Dataset& data, Samples samples) {
  constexpr std::size_t kChunk = 256;
  Totals sum;
  for (std::size_t at = 0; at < samples.size(); at += kChunk) {
    const Totals part = forward(data, samples.subspan(at, std::min(kChunk, samples.size() - at)));
    sum.loss += part.loss;
    sum.correct += part.correct;
  }
  const auto count = static_cast<double>(samples.size());
  return {sum.loss / count, static_cast<double>(sum.correct) / count};
}

Mlp::Totals Mlp::forward(const Dataset& data, Samples samples) {
  inputs_.resize(samples.size() * to_size(data.width()));
  data.gather(samples, inputs_.data());
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    Layer& layer = layers_[i];
    layer.output.resize(to_size(layer.out) * samples.size());
    layer.slope.resize(layer.output.size());
    matmul_.multiply(weight_of(layer), input_of(i, std::ssize(samples)), layer.output.data());
    add_bias(layer.output.data(), parameters().subspan(layer.bias, to_size(layer.out)),
             samples.size(), i + 1 < layers_.size());
  }
  return cross_entropy(data, samples);
}

// Also leaves the last layer's slope: the softmax, less one at the label.
Mlp::Totals Mlp::cross_entropy(const Dataset& data, Samples samples) {
  const Floats& logits = layers_.back().output;
  Floats& slope = layers_.back().slope;
  const std::size_t stride = samples.size();
  Totals totals;
  for (std::size_t sample = 0; sample < samples.size(); ++sample) {
    std::size_t top = sample;
    for (std::size_t at = sample; at < logits.size(); at += stride) {
      if (logits[at] > logits[top]) top = at;
    }
    float sum = 0;
    for (std::size_t at = sample; at < logits.size(); at += stride) {
      slope[at] = std::exp(logits[at] - logits[top]);
      sum += slope[at];
    }
    for (std::size_t at = sample; at < logits.size(); at += stride) slope[at] /= sum;
    const std::size_t label = to_size(data.label(samples[sample])) * stride + sample;
    slope[label] -= 1;
    totals.loss += std::log(sum) + (logits[top] - logits[label]);
    totals.correct += top == label ? 1 : 0;
  }
  return totals;
}

Matrix Mlp::weight_of(const Layer& layer) const {
  return {&parameters_[layer.weight], layer.out, layer.in};
}

Matrix Mlp::input_of(std::size_t layer, std::int64_t samples) const {
  if (layer == 0) return Matrix{inputs_.data(), samples, layers_[0].in}.transpose();
  return {layers_[layer - 1].output.data(), layers_[layer].in, samples};
}

}  // namespace stepwell::models
