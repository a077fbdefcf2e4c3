#pragma once

#include <fmt/format.h>

#include <concepts>
#include <string>
#include <string_view>
#include <vector>

namespace stepwell::report {

// A piece of a page. It can be made only from a literal, and any string put into that is escaped,
// so a user's text stays text.
class Html {
 public:
  Html() = default;

  // Fills in the `{}` of `markup`. Fractions get one decimal, which is enough for pixels.
  template <std::size_t Size, typename... Args>
  explicit Html(const char (&markup)[Size], const Args&... args)
      : markup_(fmt::format(fmt::runtime(markup), piece(args)...)) {}

  Html& operator+=(const Html& more) {
    markup_ += more.markup_;
    return *this;
  }

  [[nodiscard]] const std::string& str() const { return markup_; }

 private:
  static std::string piece(const Html& html) { return html.markup_; }
  static std::string piece(std::string_view text);
  static std::string piece(double number);
  static std::string piece(std::integral auto number) { return std::to_string(number); }

  std::string markup_;
};

using Cells = std::vector<std::string>;

[[nodiscard]] Html table_row(const Cells& cells);
[[nodiscard]] Html table_of(const Cells& heads, const Html& rows);

// `kind` is good, busy, bad or idle.
[[nodiscard]] Html badge(std::string_view kind, std::string_view text);

[[nodiscard]] Html tile(std::string_view label, std::string_view value, std::string_view detail);

// A whole document that loads nothing and runs nothing.
[[nodiscard]] Html document(std::string_view title, const Html& body);

}  // namespace stepwell::report
