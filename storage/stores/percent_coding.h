#pragma once

#include <string>
#include <string_view>

namespace stepwell {

// Encodes all but letters, digits, "-._~" and the characters in `keep`.
[[nodiscard]] std::string url_encode(std::string_view text, std::string_view keep = {});

[[nodiscard]] std::string url_decode(std::string_view text);

}  // namespace stepwell
