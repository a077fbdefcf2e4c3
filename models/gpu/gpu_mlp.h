#pragma once

#include "device/blas.h"
#include "device/mlp_kernels.h"
#include "models/mlp.h"

namespace stepwell::models {

// An Mlp and its data set on a GPU, at work on the default stream.
//
// A small lane leaves a GPU idle between launches, so a fixed group of lanes is computed at once,
// whichever of them a rank was given. Every call then has the same shapes, cuBLAS picks the same
// kernels, and a lane has the same bits on any rank.
class GpuMlp {
 public:
  // Is told that each lane's gradient is final from this value on.
  using Ready = std::function<void(std::size_t from)>;

  // Starts from `model`'s parameters. `batch` is the largest one.
  GpuMlp(const Gpu& gpu, Mlp& model, const Dataset& data, std::int64_t batch, int lanes);

  [[nodiscard]] std::span<float> parameters() const { return {parameters_.data(), count_}; }
  [[nodiscard]] int lanes_in_group() const { return group_; }
  [[nodiscard]] int blas_version() const { return blas_.version(); }

  // Overwrites a gradient for each lane of the group, `stride` apart from `out` on: that of the
  // lane's summed loss, and then that loss. `batch` is on the GPU.
  void gradients(Samples batch, int first_lane, float* out, std::size_t stride, const Ready& ready);

 private:
  struct Layer {
    int in = 0;
    int out = 0;
    std::size_t weight = 0;  // offsets into the parameters
    std::size_t bias = 0;
    GpuBuffer output{};
    GpuBuffer slope{};  // of the loss, by the output before its ReLU
  };

  [[nodiscard]] std::size_t values(std::int64_t width) const;
  [[nodiscard]] GpuBuffer matrix(std::int64_t width) const;
  [[nodiscard]] const float* input_of(std::size_t layer) const;
  void forward(Samples batch, const LaneRows& rows);

  Gpu gpu_;
  std::size_t count_;
  int lanes_;
  int rows_per_lane_;
  int group_;
  Blas blas_;
  bool data_is_bytes_;
  GpuBuffer data_;
  GpuBuffer labels_;
  GpuBuffer parameters_;
  GpuBuffer inputs_;
  GpuBuffer losses_;
  std::vector<Layer> layers_;
};

}  // namespace stepwell::models
