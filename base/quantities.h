#pragma once

#include <stepwell/text.h>

#include <optional>

namespace stepwell {

inline constexpr std::int64_t kMaxSteps = 1'000'000'000'000'000;

// A stretch of training. At most one member is set.
struct Length {
  std::int64_t steps = 0;
  double epochs = 0;
  Duration time{0};

  // Epochs become one step at least; a time becomes 0.
  [[nodiscard]] std::int64_t in_steps(std::int64_t steps_per_epoch) const;
};

// These take lower case with no spaces around it, and skip underscores.
[[nodiscard]] std::optional<double> parse_real(const std::string& text);
[[nodiscard]] std::optional<std::int64_t> parse_whole(const std::string& text);  // also 1e4
[[nodiscard]] std::optional<Duration> parse_time(std::string word);
[[nodiscard]] std::optional<Length> parse_length(std::string word);  // "500", "0.5 epoch", "1 h"

}  // namespace stepwell
