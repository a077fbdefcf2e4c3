#include "transport/sum/tree_adder.h"

#include <algorithm>
#include <cfenv>
#include <cstring>

#include "base/error.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace stepwell {
namespace {

// Floats. A few tiles fit in the first-level cache, so sums in between never reach memory.
constexpr std::size_t kTile = 1024;

using Sources = std::array<const float*, 4>;

// `sum` is either apart from a source or exactly on it, which vector code does not mind.
[[gnu::always_inline]] inline void add_sources(const Sources& sources, int size, float* sum,
                                               std::size_t count) {
  const auto [a, b, c, d] = sources;
  if (size == 1) {
    if (sum != a) std::memcpy(sum, a, count * sizeof(float));
  } else if (size == 2) {
#pragma GCC ivdep
    for (std::size_t i = 0; i < count; ++i) sum[i] = a[i] + b[i];
  } else if (size == 3) {
#pragma GCC ivdep
    for (std::size_t i = 0; i < count; ++i) sum[i] = (a[i] + b[i]) + c[i];
  } else {
#pragma GCC ivdep
    for (std::size_t i = 0; i < count; ++i) sum[i] = (a[i] + b[i]) + (c[i] + d[i]);
  }
}

[[gnu::noinline]] void add_plain(const Sources& sources, int size, float* sum, std::size_t count) {
  add_sources(sources, size, sum, count);
}

#ifdef __x86_64__

[[gnu::target("avx2")]] void add_avx2(const Sources& sources, int size, float* sum,
                                      std::size_t count) {
  add_sources(sources, size, sum, count);
}

[[gnu::target("avx512f")]] void add_avx512(const Sources& sources, int size, float* sum,
                                           std::size_t count) {
  add_sources(sources, size, sum, count);
}

// Not target_clones, whose resolvers run before a sanitizer is ready for them.
auto widest_kernel() {
  if (__builtin_cpu_supports("avx512f")) return add_avx512;
  return __builtin_cpu_supports("avx2") ? add_avx2 : add_plain;
}

class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    if (differs()) _mm_setcsr(kDefault);
  }
  ~DefaultFloatMode() {
    if (differs()) _mm_setcsr(before_);
  }

 private:
  static constexpr unsigned kDefault = 0x1f80;
  static constexpr unsigned kStatusFlags = 0x3f;

  [[nodiscard]] bool differs() const { return (before_ & ~kStatusFlags) != kDefault; }

  unsigned before_ = _mm_getcsr();
};

#else

auto widest_kernel() { return add_plain; }

class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_{};
};

#endif

[[gnu::noinline]] void scale(const float* values, float weight, std::span<float> products) {
  for (std::size_t i = 0; i < products.size(); ++i) products[i] = values[i] * weight;
}

const TreeAdder::Input* find_input(std::span<const TreeAdder::Input> inputs, LaneRange node) {
  const auto found = std::ranges::lower_bound(
      inputs, node.begin, {}, [](const TreeAdder::Input& input) { return input.lanes.begin; });
  STEPWELL_CHECK(found != inputs.end() && found->lanes.begin == node.begin &&
                 node.contains(found->lanes));
  return found->lanes == node ? &*found : nullptr;
}

}  // namespace

TreeAdder::TreeAdder(LaneRange node, std::span<const Input> inputs) {
  const Operand root = compile(node, inputs, 0);
  if (steps_.empty()) steps_.push_back({{root}, 1, 0});
  if (steps_.size() == 1) return;
  scratch_.resize(kTile * (std::ranges::max(steps_, {}, &Step::tile).tile + 1));
}

TreeAdder::Operand TreeAdder::compile(LaneRange node, std::span<const Input> inputs,
                                      int first_free_tile) {
  if (const Input* input = find_input(inputs, node)) return {input->values};

  // Two levels of the tree make a step. Addition commutes, so a child that is an input goes last.
  std::array children{left_child(node), right_child(node)};
  if (find_input(inputs, children[0]) != nullptr) std::swap(children[0], children[1]);
  Step step{.tile = first_free_tile};
  const auto append = [&](LaneRange operand) {
    const Operand compiled = compile(operand, inputs, first_free_tile);
    if (compiled.input == nullptr) ++first_free_tile;
    step.operands.at(step.size++) = compiled;
  };
  for (const LaneRange child : children) {
    if (find_input(inputs, child) != nullptr) {
      append(child);
    } else {
      append(left_child(child));
      append(right_child(child));
    }
  }
  steps_.push_back(step);
  return {nullptr, step.tile};
}

void TreeAdder::add(std::size_t offset, std::size_t count, float* sum) {
  const DefaultFloatMode mode;
  const auto kernel = widest_kernel();
  const std::size_t stride = steps_.size() == 1 ? count : kTile;
  const auto tile = [this](int number) { return scratch_.data() + (kTile * number); };
  for (std::size_t done = 0; done < count; done += stride) {
    for (const Step& step : steps_) {
      Sources sources{};
      for (int i = 0; i < step.size; ++i) {
        const Operand& operand = step.operands[i];
        sources[i] = operand.input != nullptr ? operand.input + offset + done : tile(operand.tile);
      }
      kernel(sources, step.size, &step == &steps_.back() ? sum + done : tile(step.tile),
             std::min(stride, count - done));
    }
  }
}

void write_lane(std::span<float> buffer, const float* values, float weight, bool accumulate) {
  if (!accumulate) {
    if (values == nullptr) std::ranges::fill(buffer, 0.0F);
    if (values != nullptr) scale(values, weight, buffer);
    return;
  }
  const auto kernel = widest_kernel();
  std::array<float, kTile> products{};
  for (std::size_t done = 0; done < buffer.size(); done += kTile) {
    const std::size_t count = std::min(kTile, buffer.size() - done);
    if (values != nullptr) scale(values + done, weight, std::span(products).first(count));
    const DefaultFloatMode mode;
    kernel({&buffer[done], products.data()}, 2, &buffer[done], count);
  }
}

}  // namespace stepwell
