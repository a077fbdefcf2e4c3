#include "storage/run/checkpoint/json_text.h"

#include <fmt/core.h>

namespace stepwell {

std::string json_string(std::string_view text) {
  std::string quoted;
  quoted.reserve(text.size() + 2);
  quoted += '"';
  for (const char c : text) {
    if (c == '"' || c == '\\') quoted += '\\';
    if (static_cast<unsigned char>(c) < ' ') {
      quoted += fmt::format("\\u{:04x}", static_cast<unsigned char>(c));
    } else {
      quoted += c;
    }
  }
  quoted += '"';
  return quoted;
}

std::string json_shape(const Shape& shape) {
  return "[" + json_list(shape, [](std::int64_t size) { return std::to_string(size); }) + "]";
}

}  // namespace stepwell
