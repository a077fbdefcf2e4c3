#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <span>
#include <vector>

#include "device/update_rules.h"

// The loops around the matrix products. Each is compiled for several instruction sets, and fixes
// its order of operations, so all of them give the same bits at any alignment.
namespace stepwell::models {

template <typename T>
struct CacheLineAllocator {
  using value_type = T;
  static constexpr std::align_val_t kAlignment{64};

  T* allocate(std::size_t n) { return static_cast<T*>(::operator new(n * sizeof(T), kAlignment)); }
  void deallocate(T* memory, std::size_t) { ::operator delete(memory, kAlignment); }
  bool operator==(const CacheLineAllocator&) const = default;
};
using Floats = std::vector<float, CacheLineAllocator<float>>;

// Copies the chosen rows of `table`, divided by 255.
void gather_bytes(const std::byte* table, std::size_t width, std::span<const std::uint32_t> rows,
                  float* out);

// `values` is [bias.size(), columns].
void add_bias(float* values, std::span<const float> bias, std::size_t columns, bool relu);
void sum_rows(const float* values, std::size_t columns, std::span<float> sums);
void relu_backward(const float* activations, std::span<float> gradient);
void add_to(std::span<float> sum, const float* addend);
[[nodiscard]] double sum_of_squares(std::span<const float> values);

void sgd_update(SgdStep step, std::span<float> weights, const float* gradient, float* velocity);
void adamw_update(AdamwStep step, std::span<float> weights, const float* gradient, float* mean,
                  float* square);

// Treats denormal numbers as zero on this thread, and on threads that it starts meanwhile. Adam's
// moments decay into that range, where arithmetic is many times slower.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  unsigned before_ = 0;
};

}  // namespace stepwell::models
