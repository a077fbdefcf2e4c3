#pragma once

#include <string>
#include <string_view>

namespace stepwell {

// `printable`, and with no line break and nothing that reorders a line: for every line of output
// that holds text from a run or a user.
[[nodiscard]] std::string one_line(std::string_view text);

// The same for a message, whose further lines begin with a mark so that none can pass for another.
[[nodiscard]] std::string as_message(std::string_view text);

}  // namespace stepwell
