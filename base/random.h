#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace stepwell {

// SplitMix64. The standard library's shuffle and distributions differ between implementations, and
// a run must go on with the same samples wherever it resumes.
class Random {
 public:
  enum class Use : std::uint64_t { kWeights = 1, kHoldOut, kShuffle };

  Random(std::uint64_t seed, Use use, std::uint64_t index = 0) : state_(seed) {
    state_ = next() ^ static_cast<std::uint64_t>(use);
    state_ = next() ^ index;
    state_ = next();
  }

  std::uint64_t next() {
    std::uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ (z >> 30U)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27U)) * 0x94D049BB133111EB;
    return z ^ (z >> 31U);
  }

  // In [0, limit). The bias is below limit / 2^64.
  std::uint64_t below(std::uint64_t limit) { return next() % limit; }

  // In [-1, 1).
  float symmetric() { return static_cast<float>(next() >> 40U) * 0x1p-23F - 1; }

  void shuffle(std::vector<std::uint32_t>& items) {
    for (std::size_t n = items.size(); n > 1; --n) std::swap(items[n - 1], items[below(n)]);
  }

 private:
  std::uint64_t state_;
};

}  // namespace stepwell
