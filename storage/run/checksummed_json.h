#pragma once

#include <string>
#include <string_view>

// A JSON object that carries its own checksum. Its text starts with
//
//   {"checksum":"xxh3-128:<32 digits>"
//
// and the digits are the hash of the whole text with those 32 digits all '0'.
namespace stepwell {

// `object` is the text of a JSON object with no "checksum" field. The result ends in a line feed.
[[nodiscard]] std::string add_checksum(std::string object);

// Throws kDamaged, naming `what`, unless the checksum holds; kUnsupported for another algorithm.
void verify_checksum(std::string_view text, std::string_view what);

}  // namespace stepwell
