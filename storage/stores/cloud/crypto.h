#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/hash.h"

struct evp_md_ctx_st;

// Digests and signatures are raw bytes.
namespace stepwell::cloud {

class Sha256 {
 public:
  Sha256();
  void add(Bytes bytes);
  [[nodiscard]] std::string finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

[[nodiscard]] std::string sha256(std::string_view text);
[[nodiscard]] std::string md5(std::string_view text);
[[nodiscard]] std::string hmac_sha256(std::string_view key, std::string_view text);

// Nothing if `pem` is not an unencrypted RSA private key.
[[nodiscard]] std::optional<std::string> sign_rs256(std::string_view pem, std::string_view text);

// Big-endian, in base64, as both S3 and GCS write it.
[[nodiscard]] std::string crc32c_text(std::uint32_t crc);

}  // namespace stepwell::cloud
