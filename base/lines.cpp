#include "base/lines.h"

#include <fmt/format.h>
#include <stepwell/text.h>

#include <array>

#include "base/text.h"

namespace stepwell {

std::string one_line(std::string_view text) {
  // Unicode's line and paragraph separators, and its controls of the direction of writing.
  // NOLINTBEGIN(misc-misleading-bidirectional)
  constexpr auto kHidden =
      std::to_array<std::pair<std::string_view, std::string_view>>({{"\xd8\x9c", "u061c"},
                                                                    {"\xe2\x80\x8e", "u200e"},
                                                                    {"\xe2\x80\x8f", "u200f"},
                                                                    {"\xe2\x80\xa8", "u2028"},
                                                                    {"\xe2\x80\xa9", "u2029"},
                                                                    {"\xe2\x80\xaa", "u202a"},
                                                                    {"\xe2\x80\xab", "u202b"},
                                                                    {"\xe2\x80\xac", "u202c"},
                                                                    {"\xe2\x80\xad", "u202d"},
                                                                    {"\xe2\x80\xae", "u202e"},
                                                                    {"\xe2\x81\xa6", "u2066"},
                                                                    {"\xe2\x81\xa7", "u2067"},
                                                                    {"\xe2\x81\xa8", "u2068"},
                                                                    {"\xe2\x81\xa9", "u2069"},
                                                                    {"\n", "x0a"}});
  // NOLINTEND(misc-misleading-bidirectional)
  std::string line = printable(text);
  for (const auto& [character, name] : kHidden)
    line = replaced(line, character, fmt::format("\\{}", name));
  return line;
}

std::string as_message(std::string_view text) {
  constexpr std::string_view kMark = "  | ";
  std::string message;
  for (text = text.substr(0, text.find_last_not_of('\n') + 1);;) {
    const std::size_t end = text.find('\n');
    message += one_line(text.substr(0, end));
    if (end == std::string_view::npos) return message;
    text.remove_prefix(end + 1);
    message.append("\n").append(text.starts_with(kMark) ? "" : kMark);
  }
}

}  // namespace stepwell
