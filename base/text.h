#pragma once

#include <stepwell/tensor.h>
#include <stepwell/text.h>

#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace stepwell {

[[nodiscard]] bool is_utf8(std::string_view text);
[[nodiscard]] std::string to_lower(std::string_view text);
[[nodiscard]] std::string_view trimmed(std::string_view text);
[[nodiscard]] std::string replaced(std::string_view text, std::string_view old,
                                   std::string_view with);

// Pairs of lower-case digits.
[[nodiscard]] std::string to_hex(std::string_view bytes);
[[nodiscard]] std::optional<std::string> from_hex(std::string_view hex);

// Nothing unless all of `text` is one decimal number.
template <typename Number>
[[nodiscard]] std::optional<Number> parse_all(std::string_view text) {
  Number number{};
  const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (failure != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

[[nodiscard]] inline auto whole_number(std::string_view text) { return parse_all<int>(text); }
[[nodiscard]] inline auto parse_integer(std::string_view text) {
  return parse_all<std::int64_t>(text);
}

// "rank 2", "ranks 0-1, 5". `ranks` is sorted; a long list is cut short.
[[nodiscard]] std::string format_ranks(const std::vector<int>& ranks);

// "[256, 784]".
[[nodiscard]] std::string format_shape(const Shape& shape);

// The first `limit` items, then "and 12 more".
[[nodiscard]] std::string join(const std::vector<std::string>& items, std::string_view separator,
                               std::size_t limit = 10);

}  // namespace stepwell
