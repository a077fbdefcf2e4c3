#pragma once

#include <stepwell/tensor.h>

#include <string>
#include <string_view>

// Writes JSON straight into a string. For 100,000 tensors that is several times faster than
// building a document first, and fields keep their order.
namespace stepwell {

// `text` must be UTF-8.
[[nodiscard]] std::string json_string(std::string_view text);

// "[256,784]".
[[nodiscard]] std::string json_shape(const Shape& shape);

// The texts that `write` gives for each item, with `separator` between them.
template <typename Items, typename Write>
[[nodiscard]] std::string json_list(const Items& items, const Write& write,
                                    std::string_view separator = ",") {
  std::string text;
  for (const auto& item : items) {
    if (!text.empty()) text += separator;
    text += write(item);
  }
  return text;
}

}  // namespace stepwell
