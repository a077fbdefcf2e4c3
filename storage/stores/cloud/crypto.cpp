#include "storage/stores/cloud/crypto.h"

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/pem.h>

#include "base/error.h"
#include "storage/stores/cloud/encoding.h"

namespace stepwell::cloud {
namespace {

const unsigned char* unsigned_data(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

unsigned char* unsigned_buffer(std::string& text) {
  return reinterpret_cast<unsigned char*>(text.data());
}

void require(bool worked, std::string_view algorithm) {
  if (worked) return;
  ERR_clear_error();
  throw make_error(ErrorCode::kFailed, "OpenSSL cannot compute {}; check its configuration",
                   algorithm);
}

}  // namespace

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  require(context_ && EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr) == 1, "SHA-256");
}

void Sha256::add(Bytes bytes) {
  require(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1, "SHA-256");
}

std::string Sha256::finish() {
  std::string digest(32, '\0');
  require(EVP_DigestFinal_ex(context_.get(), unsigned_buffer(digest), nullptr) == 1, "SHA-256");
  return digest;
}

std::string sha256(std::string_view text) {
  Sha256 digest;
  digest.add(bytes_of(text));
  return digest.finish();
}

std::string md5(std::string_view text) {
  std::string digest(16, '\0');
  require(EVP_Digest(text.data(), text.size(), unsigned_buffer(digest), nullptr, EVP_md5(),
                     nullptr) == 1,
          "MD5");
  return digest;
}

std::string hmac_sha256(std::string_view key, std::string_view text) {
  std::string digest(32, '\0');
  require(HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), unsigned_data(text),
               text.size(), unsigned_buffer(digest), nullptr) != nullptr,
          "HMAC");
  return digest;
}

std::optional<std::string> sign_rs256(std::string_view pem, std::string_view text) {
  const std::unique_ptr<BIO, decltype(&BIO_free)> input(
      BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free);
  // Without this, OpenSSL would ask the terminal for an encrypted key's password.
  const auto no_password = [](char*, int, int, void*) { return -1; };
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      input ? PEM_read_bio_PrivateKey(input.get(), nullptr, no_password, nullptr) : nullptr,
      EVP_PKEY_free);
  if (!key || EVP_PKEY_base_id(key.get()) != EVP_PKEY_RSA) {
    ERR_clear_error();
    return std::nullopt;
  }
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(),
                                                                        EVP_MD_CTX_free);
  auto size = static_cast<std::size_t>(EVP_PKEY_size(key.get()));
  std::string signature(size, '\0');
  require(context &&
              EVP_DigestSignInit(context.get(), nullptr, EVP_sha256(), nullptr, key.get()) == 1 &&
              EVP_DigestSign(context.get(), unsigned_buffer(signature), &size, unsigned_data(text),
                             text.size()) == 1,
          "an RSA signature");
  signature.resize(size);
  return signature;
}

std::string crc32c_text(std::uint32_t crc) {
  std::string bytes;
  for (int shift = 24; shift >= 0; shift -= 8) bytes += static_cast<char>(crc >> shift);
  return base64(bytes);
}

}  // namespace stepwell::cloud
