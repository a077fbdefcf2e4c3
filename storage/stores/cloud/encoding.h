#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/text.h"
#include "storage/stores/percent_coding.h"

namespace stepwell::cloud {

// Query parameters, form fields or headers. Header names are lower case.
using Fields = std::map<std::string, std::string, std::less<>>;

// Empty if there is no such field.
[[nodiscard]] std::string field(const Fields& fields, std::string_view name);

// Percent-decodes, and reads "+" as a space, as S3's listings write it.
[[nodiscard]] std::string form_decode(std::string_view text);

// "a=1&b=", sorted by encoded name.
[[nodiscard]] std::string encode_query(const Fields& fields);

[[nodiscard]] std::string base64(std::string_view bytes);
[[nodiscard]] std::string base64_url(std::string_view bytes);

// The whole of `text` as a size or an offset.
[[nodiscard]] std::optional<std::uint64_t> parse_size(std::string_view text);

// "2026-03-01T14:05:09Z", with any fraction or zone offset, as Unix milliseconds.
[[nodiscard]] std::optional<std::int64_t> parse_iso_time(const std::string& text);

// A server's words as one short line, without any of `secrets`, whole or in part, and without the
// user and password of any URL.
[[nodiscard]] std::string quotable(std::string_view text, const std::vector<std::string>& secrets);

}  // namespace stepwell::cloud
