#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace stepwell {

// Up to one byte more than `limit`, from a file or a pipe. Nothing on failure, with errno set.
[[nodiscard]] std::optional<std::string> read_up_to(const std::string& path, std::size_t limit);

// UTF-8, UTF-16 or UTF-32 as UTF-8 with no byte order mark. UTF-8 is not validated, so that a
// comment or a path may hold any bytes. Nothing if `bytes` are not text.
[[nodiscard]] std::optional<std::string> decode_text(std::string_view bytes);

}  // namespace stepwell
