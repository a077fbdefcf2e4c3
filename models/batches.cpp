#include "models/batches.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/random.h"

namespace stepwell::models {

Split hold_out(std::int64_t samples, double share, std::uint64_t seed) {
  const std::int64_t held =
      share > 0 ? std::max<std::int64_t>(1, std::llround(static_cast<double>(samples) * share)) : 0;
  if (held >= samples) {
    throw invalid("data.validation {} leaves none of the {} samples to train on; lower it", share,
                  samples);
  }
  std::vector<std::uint32_t> all(static_cast<std::size_t>(samples));
  std::iota(all.begin(), all.end(), 0U);
  Random(seed, Random::Use::kHoldOut).shuffle(all);
  return {.train = {all.begin() + held, all.end()},
          .validation = {all.begin(), all.begin() + held}};
}

Batches::Batches(std::vector<std::uint32_t> samples, std::int64_t batch, int lanes,
                 std::uint64_t seed)
    : samples_(std::move(samples)), batch_(batch), lanes_(lanes), seed_(seed) {}

std::int64_t Batches::steps_per_epoch() const {
  return (std::ssize(samples_) + batch_ - 1) / batch_;
}

std::int64_t Batches::batch_size(std::int64_t step) const {
  return std::min(batch_, std::ssize(samples_) - batch_begin(step));
}

std::int64_t Batches::batch_begin(std::int64_t step) const {
  return step % steps_per_epoch() * batch_;
}

Samples Batches::epoch_order(std::int64_t step) {
  if (const std::int64_t epoch = step / steps_per_epoch(); epoch != shuffled_epoch_) {
    shuffled_ = samples_;
    Random(seed_, Random::Use::kShuffle, static_cast<std::uint64_t>(epoch)).shuffle(shuffled_);
    shuffled_epoch_ = epoch;
  }
  return shuffled_;
}

Samples Batches::lane(std::int64_t step, int lane) {
  const auto batch = epoch_order(step).begin() + batch_begin(step);
  const std::int64_t size = batch_size(step);
  return {batch + size * lane / lanes_, batch + size * (lane + 1) / lanes_};
}

}  // namespace stepwell::models
