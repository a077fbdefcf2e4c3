#include "base/hash.h"

#include <fmt/core.h>
#include <isa-l/crc.h>

#include <charconv>

namespace stepwell {

std::string Hash::hex() const { return fmt::format("{:016x}{:016x}", high, low); }

std::string Hash::tagged() const { return fmt::format("{}:{}", kHashAlgorithm, hex()); }

std::optional<Hash> Hash::from_hex(std::string_view hex) {
  if (hex.size() != 32 || hex.find_first_not_of("0123456789abcdef") != std::string_view::npos) {
    return std::nullopt;
  }
  Hash hash;
  const char* digits = &hex.front();
  std::from_chars(digits, digits + 16, hash.high, 16);
  std::from_chars(digits + 16, digits + 32, hash.low, 16);
  return hash;
}

Hash hash_pieces(std::span<const HashPiece> pieces) {
#ifdef __x86_64__
  auto* kernel = __builtin_cpu_supports("avx2") ? xxh3_avx2 : xxh3_baseline;
  if (__builtin_cpu_supports("avx512f")) kernel = xxh3_avx512f;
#else
  const auto kernel = xxh3_baseline;
#endif
  Hash hash;
  kernel(pieces.data(), pieces.size(), &hash.high, &hash.low);
  return hash;
}

Hash hash_bytes(Bytes bytes) {
  const HashPiece whole{bytes.data(), bytes.size()};
  return hash_pieces({&whole, 1});
}

std::uint32_t crc32c(Bytes bytes, std::uint32_t crc) {
  // ISA-L takes an int for the size, and a pointer that it does not write through.
  for (std::size_t done = 0; done < bytes.size(); done += kGiB) {
    auto* data = reinterpret_cast<unsigned char*>(const_cast<std::byte*>(&bytes[done]));
    crc = ~crc32_iscsi(data, static_cast<int>(std::min(bytes.size() - done, kGiB)), ~crc);
  }
  return crc;
}

}  // namespace stepwell
