#pragma once

#include <fmt/format.h>
#include <stepwell/keep.h>

#include <string>
#include <string_view>
#include <vector>

#include "base/text.h"

namespace stepwell {

// "1 rank", "2 ranks".
template <typename Number>
[[nodiscard]] std::string count_of(Number count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

// "accuracy=0.98 loss=0.07".
[[nodiscard]] inline std::string format_metrics(const Metrics& metrics) {
  std::string text;
  for (const auto& [name, value] : metrics) {
    text += fmt::format("{}{}={:.6g}", text.empty() ? "" : " ", name, value);
  }
  return text;
}

// The pieces between any of `separators`, without the empty ones.
[[nodiscard]] inline std::vector<std::string_view> split(std::string_view text,
                                                         std::string_view separators) {
  std::vector<std::string_view> pieces;
  while (!text.empty()) {
    const std::string_view piece = text.substr(0, text.find_first_of(separators));
    if (!piece.empty()) pieces.push_back(piece);
    text.remove_prefix(piece.empty() ? 1 : piece.size());
  }
  return pieces;
}

}  // namespace stepwell
