#pragma once

#include <functional>
#include <mutex>
#include <pugixml.hpp>
#include <string>
#include <vector>

#include "storage/stores/cloud/credential.h"
#include "storage/stores/cloud/s3/aws_config.h"

namespace stepwell::cloud {

struct S3Request {
  std::string method = "GET";
  std::string name{};  // empty for the bucket itself
  Fields query{};
  Fields headers{};
  Payload* body = nullptr;
  std::string payload_hash{};  // worked out from the body if empty
  std::uint64_t limit = 16 * kMiB;
  MutableBytes into{};

  std::string_view permission;            // the IAM action, for messages
  bool returns_object = false;            // the body of a success is data, not the server's words
  std::string_view result{};              // the root element that a success must have
  std::vector<std::string_view> allow{};  // error codes that the caller handles

  // Asked before each retry: true if the request turns out to be needless.
  std::function<bool()> is_settled{};
};

struct S3Reply {
  HttpResponse http;
  pugi::xml_document xml;
  std::string code;      // one of `allow`, or empty
  bool settled = false;  // by `is_settled`, so there is no answer
};

// Signs and sends the requests for one bucket, following its region and the server's clock.
// Thread-safe.
class S3Client {
 public:
  S3Client(Session& session, std::string bucket, const AwsConfig& config);

  // Tries until the request succeeds or fails in an allowed way; otherwise throws.
  S3Reply send(Call& call, const S3Request& request);

  // Has the server check the body of an upload. Returns its CRC32C if that is what checks it.
  std::string protect(S3Request& request) const;

  [[nodiscard]] bool uses_crc32c() const { return uses_crc32c_; }
  [[nodiscard]] bool is_aws() const;

  // The URL that a request for `name` goes to now.
  [[nodiscard]] Url address(std::string_view name) const { return address(name, region()); }

 private:
  [[nodiscard]] std::string region() const;
  [[nodiscard]] Url address(std::string_view name, const std::string& region) const;
  [[nodiscard]] HttpRequest prepare(Call& call, const S3Request& request, const std::string& region,
                                    std::string_view payload_hash,
                                    const Credential& credential) const;
  [[nodiscard]] bool confirms_crc32c(const S3Request& request, const HttpResponse& response);
  [[nodiscard]] bool follow_region(const S3Reply& reply, const std::string& used);
  [[nodiscard]] Error explain(const Call& call, const S3Request& request, const S3Reply& reply,
                              const std::string& cause, const Credential& credential) const;

  Session& session_;
  std::string bucket_;
  std::optional<Url> endpoint_;
  bool path_style_ = false;
  bool uses_crc32c_;
  std::atomic<bool> ignores_crc32c_ = false;
  CredentialCache credentials_;
  mutable std::mutex mutex_;
  std::string region_;  // empty until one is set or learned
};

// Whether an S3 error code says to try again, whatever the status that it came with.
[[nodiscard]] bool is_transient_s3_code(std::string_view code);

}  // namespace stepwell::cloud
