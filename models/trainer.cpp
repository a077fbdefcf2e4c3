#include "models/trainer.h"

#include <fmt/core.h>

#include <cmath>

#include "base/error.h"

namespace stepwell::models {

void StepTrainer::add_state(std::vector<NamedTensor>& all, std::string_view kind,
                            const std::vector<NamedTensor>& tensors) {
  for (const auto& [name, view] : tensors) {
    all.push_back({fmt::format("optimizer.{}.{}", name, kind), view});
  }
}

void StepTrainer::add_update_count(std::vector<NamedTensor>& all, std::int64_t* updates) {
  if (updates != nullptr) all.push_back({"optimizer.step", {updates, DType::kI64, {}}});
}

void StepTrainer::check_loss(std::int64_t step, float loss) {
  if (std::isfinite(loss)) return;
  throw make_error(ErrorCode::kFailed,
                   "training diverged: the loss is NaN or infinite in step {}; lower "
                   "optimizer.lr, set optimizer.clip_norm or scale the inputs down",
                   step + 1);
}

Trainer::Trainer(const Dataset& data, Batches& batches, Mlp& model,
                 const OptimizerOptions& optimizer)
    : data_(data),
      batches_(batches),
      model_(model),
      optimizer_(optimizer, model.parameters().size()) {}

std::vector<NamedTensor> Trainer::state() {
  std::vector<NamedTensor> tensors;
  for (Optimizer::State& state : optimizer_.state()) {
    add_state(tensors, state.name, model_.tensors(state.values));
  }
  add_update_count(tensors, optimizer_.adamw_updates());
  return tensors;
}

void Trainer::compute(std::int64_t step, const Lane& lane, const Ready& ready) {
  // Adding inside the matrix products would round differently from adding the finished gradient.
  if (lane.accumulate) addend_.resize(gradient_count());
  const std::span<float> out = lane.accumulate ? std::span<float>(addend_) : lane.gradient;
  out.back() = model_.loss(data_, batches_.lane(step, lane.index));
  model_.backward(out.first(out.size() - 1), lane.accumulate ? Ready() : ready);
  if (lane.accumulate) add_to(lane.gradient, addend_.data());
}

double Trainer::update(std::int64_t step, std::span<const float> sum) {
  check_loss(step, sum.back());
  const std::int64_t samples = batches_.batch_size(step);
  optimizer_.update(step, model_.parameters(), sum.first(sum.size() - 1), samples);
  return sum.back() / static_cast<double>(samples);
}

double Trainer::reduce_and_update(Run& run) {
  if (optimizer_.clips()) return StepTrainer::reduce_and_update(run);
  const std::int64_t samples = batches_.batch_size(run.step());
  run.before_update();  // AdamW's count of updates is guarded too
  optimizer_.begin_update(run.step(), samples);
  const auto update_slice = [&](std::size_t begin, std::span<const float> sum) {
    optimizer_.update_slice(model_.parameters(), begin, sum);
  };
  const float loss = run.reduce_and_update(model_.parameters(), update_slice).front();
  check_loss(run.step(), loss);
  return loss / static_cast<double>(samples);
}

std::optional<std::size_t> Trainer::sliced_from(const TensorView& tensor) {
  if (optimizer_.clips()) return std::nullopt;
  const auto* first = static_cast<const float*>(tensor.data);
  for (const auto& [name, values] : optimizer_.state()) {
    const bool inside =
        !std::less()(first, values.data()) && std::less()(first, values.data() + values.size());
    if (inside) return first - values.data();
  }
  return std::nullopt;
}

}  // namespace stepwell::models
