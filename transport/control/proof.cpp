#include "transport/control/proof.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include "base/error.h"
#include "base/text.h"

namespace stepwell::proof {
namespace {

Error openssl_failed(std::string_view what) {
  return make_error(ErrorCode::kFailed, "OpenSSL cannot {}; check its configuration on this host",
                    what);
}

std::string new_nonce() {
  std::string nonce(kNonceSize, '\0');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(nonce.data()), kNonceSize) != 1) {
    throw openssl_failed("make random numbers");
  }
  return nonce;
}

// The role keeps one end's tag from being played back to it as the other's.
std::string tag(std::string_view secret, std::string_view role, std::string_view first,
                std::string_view second = {}) {
  const std::string message = std::string(role).append(1, '\0').append(first).append(second);
  std::string result(kTagSize, '\0');
  if (HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
           reinterpret_cast<const unsigned char*>(message.data()), message.size(),
           reinterpret_cast<unsigned char*>(result.data()), nullptr) == nullptr) {
    throw openssl_failed("compute HMAC-SHA256");
  }
  return result;
}

bool equal_in_constant_time(std::string_view left, std::string_view right) {
  return left.size() == right.size() && CRYPTO_memcmp(left.data(), right.data(), left.size()) == 0;
}

std::string hello_for(std::string_view secret, std::string_view nonce) {
  return std::string(kMagic).append(nonce).append(tag(secret, "hello", nonce));
}

std::string answer_for(std::string_view secret, std::string_view hello, std::string_view nonce) {
  return std::string(nonce).append(tag(secret, "answer", hello, nonce));
}

}  // namespace

std::string new_secret() { return to_hex(new_nonce()); }

std::string make_hello(std::string_view secret) { return hello_for(secret, new_nonce()); }

bool check_hello(std::string_view secret, std::string_view hello) {
  return hello.size() == kHelloSize &&
         equal_in_constant_time(hello, hello_for(secret, hello.substr(kMagic.size(), kNonceSize)));
}

std::string make_answer(std::string_view secret, std::string_view hello) {
  return answer_for(secret, hello, new_nonce());
}

bool check_answer(std::string_view secret, std::string_view hello, std::string_view answer) {
  return answer.size() == kAnswerSize &&
         equal_in_constant_time(answer, answer_for(secret, hello, answer.substr(0, kNonceSize)));
}

std::string make_proof(std::string_view secret, std::string_view hello, std::string_view answer) {
  return tag(secret, "proof", hello, answer);
}

bool check_proof(std::string_view secret, std::string_view hello, std::string_view answer,
                 std::string_view proof) {
  return equal_in_constant_time(proof, make_proof(secret, hello, answer));
}

}  // namespace stepwell::proof
