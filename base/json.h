#pragma once

#include <stepwell/error.h>
#include <stepwell/keep.h>

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace stepwell {

using Json = nlohmann::json;

inline constexpr int kMaxJsonDepth = 64;

// Throws `code`, naming `what`, for text that is not JSON or nests too deeply.
[[nodiscard]] Json parse_json(std::string_view text, ErrorCode code, std::string_view what);

// One line with sorted keys. Broken UTF-8 is replaced, so check text that must survive exactly.
[[nodiscard]] std::string dump_json(const Json& value);

// On one line and in ASCII, so that no text from a run can drive a terminal.
template <typename AnyJson>
[[nodiscard]] std::string ascii_json(const AnyJson& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/true, AnyJson::error_handler_t::replace);
}

// JSON has no NaN or infinity, so those are the strings "nan", "inf" and "-inf".
[[nodiscard]] Json metrics_to_json(const Metrics& metrics);
[[nodiscard]] Metrics metrics_from_json(const Json& object);

}  // namespace stepwell

// Instantiated once in json.cpp, which spares every other file the compile time.
extern template class nlohmann::basic_json<>;
