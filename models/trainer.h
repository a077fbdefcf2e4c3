#pragma once

#include <stepwell/run.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "models/batches.h"
#include "models/dataset.h"
#include "models/mlp.h"
#include "models/optimizer.h"

namespace stepwell::models {

// What one rank does with the built-in model in a step.
class StepTrainer {
 public:
  using Ready = Mlp::Ready;

  virtual ~StepTrainer() = default;

  // Only `update` changes these two. The second is the optimizer's tensors, such as
  // `optimizer.0.weight.exp_avg`.
  [[nodiscard]] virtual std::vector<NamedTensor> parameters() = 0;
  [[nodiscard]] virtual std::vector<NamedTensor> state() = 0;

  // The parameters' gradients and then the loss, which is summed over the lanes along with them.
  [[nodiscard]] virtual std::size_t gradient_count() const = 0;

  // Of the library that multiplies the matrices.
  [[nodiscard]] virtual Settings versions() const = 0;

  virtual void compute(std::int64_t step, const Lane& lane, const Ready& ready) = 0;

  // Takes the sum over all lanes, and returns the batch's mean loss. Throws if that is not finite.
  virtual double update(std::int64_t step, std::span<const float> sum) = 0;

  // Has the run sum the lanes, and does the same.
  virtual double reduce_and_update(Run& run) { return update(run.step(), run.reduce()); }

  // TrackOptions::sliced_from for a tensor of `state`.
  [[nodiscard]] virtual std::optional<std::size_t> sliced_from(const TensorView& /*tensor*/) {
    return std::nullopt;
  }

  // Brings the weights into the Mlp that it was made with, if it trains a copy elsewhere.
  virtual void refresh_model() {}

 protected:
  static void add_state(std::vector<NamedTensor>& all, std::string_view kind,
                        const std::vector<NamedTensor>& tensors);
  static void add_update_count(std::vector<NamedTensor>& all, std::int64_t* updates);
  static void check_loss(std::int64_t step, float loss);
};

// On the CPU. The arguments must outlive it.
class Trainer final : public StepTrainer {
 public:
  Trainer(const Dataset& data, Batches& batches, Mlp& model, const OptimizerOptions& optimizer);

  std::vector<NamedTensor> parameters() override { return model_.tensors(model_.parameters()); }
  std::vector<NamedTensor> state() override;
  [[nodiscard]] std::size_t gradient_count() const override {
    return model_.parameters().size() + 1;
  }
  [[nodiscard]] Settings versions() const override { return {{"oneDNN", onednn_version()}}; }

  void compute(std::int64_t step, const Lane& lane) { compute(step, lane, {}); }
  void compute(std::int64_t step, const Lane& lane, const Ready& ready) override;
  double update(std::int64_t step, std::span<const float> sum) override;
  double reduce_and_update(Run& run) override;
  std::optional<std::size_t> sliced_from(const TensorView& tensor) override;

 private:
  const Dataset& data_;
  Batches& batches_;
  Mlp& model_;
  Optimizer optimizer_;
  Floats addend_;
};

// Trains a copy of `model` on a GPU's default stream, with all of `data` there too. `batches` and
// `model` must outlive it. Throws kInvalid if the GPU cannot be used or has too little memory.
[[nodiscard]] std::unique_ptr<StepTrainer> make_gpu_trainer(Device device, const Dataset& data,
                                                            Batches& batches, Mlp& model,
                                                            const OptimizerOptions& optimizer);

}  // namespace stepwell::models
