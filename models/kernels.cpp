#include "models/kernels.h"

#include <array>

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

// The code that picks a clone runs before ThreadSanitizer is ready, and Clang's clones cannot be
// called through a plain declaration.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) && !defined(__clang__)
#define STEPWELL_VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define STEPWELL_VECTORIZED
#endif

namespace stepwell::models {
namespace {

// Sums term(i) as 16 interleaved partial sums, which any vector width computes alike.
template <typename Sum, typename Term>
[[gnu::always_inline]] inline Sum interleaved_sum(std::size_t count, Term term) {
  constexpr std::size_t kWays = 16;
  std::array<Sum, kWays> partial{};
  std::size_t i = 0;
  for (; i + kWays <= count; i += kWays) {
#pragma GCC unroll 1
    for (std::size_t way = 0; way < kWays; ++way) partial[way] += term(i + way);
  }
  Sum sum = 0;
  for (; i < count; ++i) sum += term(i);
  for (const Sum part : partial) sum += part;
  return sum;
}

}  // namespace

STEPWELL_VECTORIZED void gather_bytes(const std::byte* table, std::size_t width,
                                      std::span<const std::uint32_t> rows, float* __restrict out) {
  // Shuffled rows are rarely in the cache; asking for all of them first overlaps the waits.
  for (const std::uint32_t row : rows) {
    for (std::size_t i = 0; i < width; i += 64) __builtin_prefetch(table + row * width + i);
  }
  for (const std::uint32_t row : rows) {
    const std::byte* source = table + row * width;
    for (std::size_t i = 0; i < width; ++i) {
      out[i] = static_cast<float>(static_cast<int>(source[i])) / 255.0F;
    }
    out += width;
  }
}

STEPWELL_VECTORIZED void add_bias(float* values, std::span<const float> bias, std::size_t columns,
                                  bool relu) {
  for (const float addend : bias) {
    for (std::size_t i = 0; i < columns; ++i) {
      const float sum = values[i] + addend;
      values[i] = relu && sum < 0 ? 0 : sum;
    }
    values += columns;
  }
}

STEPWELL_VECTORIZED void sum_rows(const float* values, std::size_t columns, std::span<float> sums) {
  for (float& sum : sums) {
    sum = interleaved_sum<float>(columns, [values](std::size_t i) { return values[i]; });
    values += columns;
  }
}

STEPWELL_VECTORIZED void relu_backward(const float* activations, std::span<float> gradient) {
  for (std::size_t i = 0; i < gradient.size(); ++i) {
    const float value = gradient[i];
    gradient[i] = activations[i] > 0 ? value : 0;
  }
}

STEPWELL_VECTORIZED void add_to(std::span<float> sum, const float* addend) {
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += addend[i];
}

STEPWELL_VECTORIZED double sum_of_squares(std::span<const float> values) {
  return interleaved_sum<double>(values.size(), [values](std::size_t i) {
    return static_cast<double>(values[i]) * values[i];
  });
}

STEPWELL_VECTORIZED void sgd_update(SgdStep step, std::span<float> weights,
                                    const float* __restrict gradient, float* __restrict velocity) {
  for (std::size_t i = 0; i < weights.size(); ++i) {
    step.apply(weights[i], gradient[i], velocity[i]);
  }
}

STEPWELL_VECTORIZED void adamw_update(AdamwStep step, std::span<float> weights,
                                      const float* __restrict gradient, float* __restrict mean,
                                      float* __restrict square) {
  for (std::size_t i = 0; i < weights.size(); ++i) {
    step.apply(weights[i], gradient[i], mean[i], square[i]);
  }
}

#ifdef __x86_64__
FlushDenormals::FlushDenormals() : before_(_mm_getcsr()) {
  _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
}
FlushDenormals::~FlushDenormals() { _mm_setcsr(before_); }
#else
FlushDenormals::FlushDenormals() = default;
FlushDenormals::~FlushDenormals() = default;
#endif

}  // namespace stepwell::models
