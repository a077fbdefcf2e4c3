#pragma once

#include <string>

#include "storage/stores/cloud/credential.h"

namespace stepwell::cloud {

struct SigningInput {
  std::string_view method;
  std::string_view encoded_path;  // exactly as it is sent
  const Fields& query;
  std::string_view payload_hash;  // SHA-256 in hex, or "UNSIGNED-PAYLOAD"
  std::string_view region;
  std::string_view service;
  std::int64_t unix_ms = 0;
};

// Signs all of `headers`, which must include "host", with AWS Signature Version 4, and adds the
// date, the session token and the authorization. Returns the signature.
std::string sign_v4(const SigningInput& input, const Credential& credential, Fields& headers);

}  // namespace stepwell::cloud
