#include <algorithm>
#include <numeric>
#include <utility>

#include "device/kernels.h"
#include "device/uploader.h"
#include "models/gpu/gpu_mlp.h"
#include "models/trainer.h"

namespace stepwell::models {
namespace {

class GpuTrainer final : public StepTrainer {
 public:
  GpuTrainer(Device device, const Dataset& data, Batches& batches, Mlp& model,
             const OptimizerOptions& optimizer)
      : gpu_(device),
        batches_(batches),
        layout_(model),
        mlp_(gpu_, model, data, batches.batch_size(0), batches.lanes()),
        plan_(optimizer),
        stride_(round_up(gradient_count(), 64)),
        scratch_(gpu_, stride_ * mlp_.lanes_in_group() * sizeof(float), "the gradients"),
        order_(gpu_, batches.samples() * sizeof(std::uint32_t), "the training data"),
        order_uploader_(gpu_, std::min<std::size_t>(order_.bytes(), kMiB), nullptr),
        squares_(gpu_, sizeof(Readings::squares), "the gradients"),
        readings_(gpu_, sizeof(Readings)),
        read_(gpu_) {
    for (std::string& name : plan_.state_names()) {
      GpuBuffer values(gpu_, mlp_.parameters().size_bytes(), "the optimizer's state");
      gpu_.clear(values.data(), values.bytes(), nullptr);
      state_.push_back({std::move(name), std::move(values)});
    }
  }

  std::vector<NamedTensor> parameters() override { return tensors(mlp_.parameters().data()); }

  std::vector<NamedTensor> state() override {
    std::vector<NamedTensor> all;
    for (const State& state : state_) add_state(all, state.name, tensors(state.values.data()));
    add_update_count(all, plan_.adamw_updates());
    return all;
  }

  [[nodiscard]] std::size_t gradient_count() const override { return mlp_.parameters().size() + 1; }

  [[nodiscard]] Settings versions() const override {
    return {{"cuBLAS", std::to_string(mlp_.blas_version())}};
  }

  void compute(std::int64_t step, const Lane& lane, const Ready& ready) override {
    const int group = mlp_.lanes_in_group();
    const int first = lane.index / group * group;
    // With a lane to itself, each layer is handed over as soon as it is known.
    if (group == 1) {
      float* const out = lane.accumulate ? scratch_.data() : lane.gradient.data();
      std::size_t end = gradient_count();
      mlp_.gradients(batch(step), first, out, stride_, [&](std::size_t from) {
        if (lane.accumulate) deliver(lane, out, from, std::exchange(end, from));
        if (ready) ready(from);
      });
      return;
    }
    if (in_scratch_ != std::pair(step, first)) {
      mlp_.gradients(batch(step), first, scratch_.data(), stride_, {});
      in_scratch_ = {step, first};
    }
    deliver(lane, scratch_.data() + (stride_ * (lane.index - first)), 0, gradient_count());
  }

  // The step's one wait for the GPU. The update itself runs while the next step is being launched.
  double update(std::int64_t step, std::span<const float> sum) override {
    const std::size_t count = sum.size() - 1;
    Readings& readings = *readings_.data<Readings>();
    gpu_.copy(&readings.loss, sum.data() + count, sizeof readings.loss, nullptr);
    if (plan_.clips()) {
      gpu_.launch(SumSquares{sum.data(), count, squares_.data<double>()}, SumSquares::kWays,
                  nullptr);
      gpu_.copy(readings.squares.data(), squares_.data(), squares_.bytes(), nullptr);
    }
    read_.record(nullptr);
    read_.wait_up_to(GpuEvent::kLocalLimit);
    check_loss(step, readings.loss);

    const std::int64_t samples = batches_.batch_size(step);
    const double squares =
        plan_.clips() ? std::accumulate(readings.squares.begin(), readings.squares.end(), 0.0) : 0;
    const auto next = plan_.next(step, samples, squares);
    float* const weights = mlp_.parameters().data();
    if (const auto* sgd = std::get_if<SgdStep>(&next)) {
      gpu_.launch(SgdUpdate{*sgd, weights, sum.data(), state_[0].values.data()}, count, nullptr);
    } else {
      gpu_.launch(AdamwUpdate{std::get<AdamwStep>(next), weights, sum.data(),
                              state_[0].values.data(), state_[1].values.data()},
                  count, nullptr);
    }
    in_scratch_.reset();
    return readings.loss / static_cast<double>(samples);
  }

  void refresh_model() override {
    const std::span<float> weights = layout_.parameters();
    const PinnedBuffer staged(gpu_, weights.size_bytes());
    gpu_.copy(staged.data<float>(), mlp_.parameters().data(), weights.size_bytes(), nullptr);
    read_.record(nullptr);
    read_.wait_up_to(GpuEvent::kLocalLimit);
    std::copy_n(staged.data<float>(), weights.size(), weights.begin());
  }

 private:
  struct State {
    std::string name;
    GpuBuffer values;
  };
  struct Readings {
    std::array<double, SumSquares::kWays> squares;
    float loss;
  };

  [[nodiscard]] std::vector<NamedTensor> tensors(float* values) const {
    std::vector<NamedTensor> cut = layout_.tensors({values, mlp_.parameters().size()});
    for (NamedTensor& tensor : cut) tensor.view.device = gpu_.device();
    return cut;
  }

  // On the GPU, which gets the order of a whole epoch at a time.
  Samples batch(std::int64_t step) {
    if (const std::int64_t epoch = step / batches_.steps_per_epoch(); epoch != epoch_) {
      order_uploader_.upload(std::as_bytes(batches_.epoch_order(step)), order_.data());
      epoch_ = epoch;
    }
    return {order_.data<std::uint32_t>() + batches_.batch_begin(step),
            static_cast<std::size_t>(batches_.batch_size(step))};
  }

  void deliver(const Lane& lane, const float* from, std::size_t begin, std::size_t end) const {
    float* const to = lane.gradient.data() + begin;
    gpu_.launch(AddTree{{from + begin, lane.accumulate ? to : nullptr}, to}, end - begin, nullptr);
  }

  const Gpu gpu_;
  Batches& batches_;
  Mlp& layout_;
  GpuMlp mlp_;
  UpdatePlan plan_;
  std::vector<State> state_;

  const std::size_t stride_;
  const GpuBuffer scratch_;                                 // a gradient for each lane of a group
  std::optional<std::pair<std::int64_t, int>> in_scratch_;  // their step and first lane
  const GpuBuffer order_;
  Uploader order_uploader_;
  std::int64_t epoch_ = -1;
  const GpuBuffer squares_;
  const PinnedBuffer readings_;
  GpuEvent read_;
};

}  // namespace

std::unique_ptr<StepTrainer> make_gpu_trainer(Device device, const Dataset& data, Batches& batches,
                                              Mlp& model, const OptimizerOptions& optimizer) {
  return std::make_unique<GpuTrainer>(device, data, batches, model, optimizer);
}

}  // namespace stepwell::models
