#include "storage/stores/cloud/s3/sigv4.h"

#include <fmt/core.h>

#include <ctime>

#include "storage/stores/cloud/crypto.h"

namespace stepwell::cloud {
namespace {

std::string timestamp(std::int64_t unix_ms) {
  const std::time_t seconds = unix_ms / 1000;
  std::tm date{};
  gmtime_r(&seconds, &date);
  return fmt::format("{:04}{:02}{:02}T{:02}{:02}{:02}Z", date.tm_year + 1900, date.tm_mon + 1,
                     date.tm_mday, date.tm_hour, date.tm_min, date.tm_sec);
}

std::string with_single_spaces(std::string_view value) {
  std::string text;
  for (const char c : trimmed(value)) {
    if (c != ' ' || !text.ends_with(' ')) text += c;
  }
  return text;
}

}  // namespace

std::string sign_v4(const SigningInput& input, const Credential& credential, Fields& headers) {
  const std::string time = timestamp(input.unix_ms);
  const std::string day = time.substr(0, 8);
  headers["x-amz-date"] = time;
  if (!credential.token.empty()) headers["x-amz-security-token"] = credential.token;

  std::string lines;
  std::string names;
  for (const auto& [name, value] : headers) {
    lines += fmt::format("{}:{}\n", name, with_single_spaces(value));
    names += names.empty() ? name : ';' + name;
  }
  const std::string canonical =
      fmt::format("{}\n{}\n{}\n{}\n{}\n{}", input.method, input.encoded_path,
                  encode_query(input.query), lines, names, input.payload_hash);
  const std::string scope = fmt::format("{}/{}/{}/aws4_request", day, input.region, input.service);

  std::string key = hmac_sha256("AWS4" + credential.secret, day);
  key = hmac_sha256(key, input.region);
  key = hmac_sha256(key, input.service);
  key = hmac_sha256(key, "aws4_request");
  std::string signature = to_hex(hmac_sha256(
      key, fmt::format("AWS4-HMAC-SHA256\n{}\n{}\n{}", time, scope, to_hex(sha256(canonical)))));
  headers["authorization"] =
      fmt::format("AWS4-HMAC-SHA256 Credential={}/{}, SignedHeaders={}, Signature={}",
                  credential.key_id, scope, names, signature);
  return signature;
}

}  // namespace stepwell::cloud
