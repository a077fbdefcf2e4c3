#pragma once

#include <fmt/core.h>

#include "worker/tracked_state.h"

// Llama 3 70B with Adam's state, all in F32, as a rank of a PyTorch job tracks it.
namespace stepwell::llama {

inline constexpr int kLayers = 80;

struct Parameter {
  std::string name;
  Shape shape;
  std::optional<std::size_t> tensor_parallel_axis{};
};

inline std::vector<Parameter> parameters(int layers) {
  constexpr std::int64_t kWidth = 8192;
  constexpr std::int64_t kKeys = 1024;
  constexpr std::int64_t kInner = 28672;
  constexpr std::int64_t kWords = 128256;
  std::vector<Parameter> all{{"model.embed_tokens.weight", {kWords, kWidth}, 0},
                             {"model.norm.weight", {kWidth}},
                             {"lm_head.weight", {kWords, kWidth}, 0}};
  const std::vector<Parameter> layer{
      {"self_attn.q_proj", {kWidth, kWidth}, 0}, {"self_attn.k_proj", {kKeys, kWidth}, 0},
      {"self_attn.v_proj", {kKeys, kWidth}, 0},  {"self_attn.o_proj", {kWidth, kWidth}, 1},
      {"mlp.gate_proj", {kInner, kWidth}, 0},    {"mlp.up_proj", {kInner, kWidth}, 0},
      {"mlp.down_proj", {kWidth, kInner}, 1},    {"input_layernorm", {kWidth}},
      {"post_attention_layernorm", {kWidth}}};
  for (int i = 0; i < layers; ++i) {
    for (const Parameter& one : layer) {
      all.push_back(one);
      all.back().name = fmt::format("model.layers.{}.{}.weight", i, one.name);
    }
  }
  return all;
}

// FSDP2 over groups of `tensor_parallel` neighbours.
struct Mesh {
  int ranks = 1;
  int tensor_parallel = 1;

  [[nodiscard]] Box box_of(const Parameter& parameter, int rank) const {
    Box box{Shape(parameter.shape.size()), parameter.shape};
    const auto chunk = [&](std::size_t axis, std::int64_t index, std::int64_t count) {
      const std::int64_t size = (box.extent[axis] + count - 1) / count;
      const std::int64_t skipped = std::min(index * size, box.extent[axis]);
      box.start[axis] += skipped;
      box.extent[axis] = std::min(size, box.extent[axis] - skipped);
    };
    if (const auto axis = parameter.tensor_parallel_axis) {
      chunk(*axis, rank % tensor_parallel, tensor_parallel);
    }
    chunk(0, rank / tensor_parallel, ranks / tensor_parallel);
    return box;
  }
};

// All tensors lie in `memory`, one on top of the other.
inline TrackedState track(const Mesh& mesh, int rank, int layers, void* memory) {
  TrackedState state;
  for (const Parameter& parameter : parameters(layers)) {
    const Box box = mesh.box_of(parameter, rank);
    const TensorView view{memory, DType::kF32, box.extent};
    TrackOptions options{.part = {{parameter.shape, box.start}}};
    state.add(parameter.name, view, options, rank);
    options.section = Section::kState;
    const std::string prefix = "optimizer/state/" + parameter.name;
    state.add(prefix + "/exp_avg", view, options, rank);
    state.add(prefix + "/exp_avg_sq", view, options, rank);
    state.add(prefix + "/step", {memory, DType::kF32, {}}, {.section = Section::kState}, rank);
  }
  for (const char* name : {"@rng/@json", "@rng/numpy", "@rng/torch", "@rng/cuda"}) {
    state.add(name, {memory, DType::kU8, {5056}}, {.per_rank = OnResize::kKeepOwn}, rank);
  }
  return state;
}

}  // namespace stepwell::llama
