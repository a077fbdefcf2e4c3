#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/bytes.h"
#include "base/hash_kernel.h"

namespace stepwell {

inline constexpr std::string_view kHashAlgorithm = "xxh3-128";

struct Hash {
  std::uint64_t high = 0;
  std::uint64_t low = 0;

  // 32 lower-case digits, as `xxhsum -H2` prints them.
  [[nodiscard]] std::string hex() const;
  [[nodiscard]] static std::optional<Hash> from_hex(std::string_view hex);

  // "xxh3-128:" and the digits.
  [[nodiscard]] std::string tagged() const;

  bool operator==(const Hash&) const = default;
};

// As if they lay one after another.
[[nodiscard]] Hash hash_pieces(std::span<const HashPiece> pieces);
[[nodiscard]] Hash hash_bytes(Bytes bytes);
[[nodiscard]] inline Hash hash_text(std::string_view text) { return hash_bytes(bytes_of(text)); }

// `crc` is the result for the bytes before these.
[[nodiscard]] std::uint32_t crc32c(Bytes bytes, std::uint32_t crc = 0);

}  // namespace stepwell
