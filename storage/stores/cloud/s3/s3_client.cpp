#include "storage/stores/cloud/s3/s3_client.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "storage/stores/cloud/crypto.h"
#include "storage/stores/cloud/s3/aws_credentials.h"
#include "storage/stores/cloud/s3/sigv4.h"

namespace stepwell::cloud {
namespace {

constexpr std::string_view kUseGs =
    "this S3 endpoint is Google Cloud Storage, which ignores S3's conditional writes, so two jobs "
    "could overwrite each other; use gs://bucket/prefix";

// A server that refuses a larger body unread resets the connection, and its answer is lost.
constexpr std::uint64_t kAskBeforeSending = 128 * kKiB;

constexpr const char* kCrcHeader = "x-amz-checksum-crc32c";
constexpr std::string_view kUnsignedPayload = "UNSIGNED-PAYLOAD";

// How often one call follows a new region, date or credential.
constexpr int kMostCorrections = 4;

bool is_one_of(std::string_view code, std::initializer_list<std::string_view> codes) {
  return std::ranges::find(codes, code) != codes.end();
}

// MinIO forgets an expired key, and then says that it does not know it.
bool may_have_expired(std::string_view code) {
  return is_one_of(code, {"ExpiredToken", "TokenRefreshRequired", "InvalidToken", "InvalidTokenId",
                          "InvalidAccessKeyId"});
}

std::string sha256_of(Payload* body) {
  Sha256 digest;
  if (body != nullptr) body->scan([&](Bytes piece) { digest.add(piece); });
  return to_hex(digest.finish());
}

bool is_host_label(std::string_view bucket) {
  return bucket.size() <= 63 &&
         bucket.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string::npos;
}

// Parses the body and sets `code`. True for a success: S3 may answer 200 first and fail later.
bool read_reply(const S3Request& request, S3Reply& reply) {
  const HttpResponse& http = reply.http;
  if (http.ok() && request.returns_object) return true;
  const std::string_view body = trimmed(http.body);
  const bool is_whole = reply.xml.load_buffer(body.data(), body.size()) && !http.too_long;
  const pugi::xml_node root = reply.xml.document_element();
  const bool is_error = root.name() == std::string_view("Error");
  if (is_error) reply.code = root.child_value("Code");
  if (reply.code.empty() && http.status == 412) reply.code = "PreconditionFailed";
  if (reply.code.empty() && http.status == 416) reply.code = "InvalidRange";
  if (!http.ok() || is_error) return false;
  if (!request.result.empty()) return is_whole && root.name() == request.result;
  return request.method != "PUT" || !http.header("etag").empty();
}

}  // namespace

bool is_transient_s3_code(std::string_view code) {
  // KMS throttles with a 400, which a bucket that it encrypts can pass on.
  if (code.find("Throttl") != std::string_view::npos) return true;
  return is_one_of(code, {"InternalError", "SlowDown", "ServiceUnavailable", "RequestTimeout",
                          "ConditionalRequestConflict", "OperationAborted", "IncompleteBody",
                          "BadDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"});
}

S3Client::S3Client(Session& session, std::string bucket, const AwsConfig& config)
    : session_(session),
      bucket_(std::move(bucket)),
      endpoint_(config.endpoint("s3")),
      uses_crc32c_(to_lower(config.setting("AWS_REQUEST_CHECKSUM_CALCULATION",
                                           "request_checksum_calculation")) != "when_required"),
      credentials_(fetch_aws_credential),
      region_(config.region()) {
  if (endpoint_ && (endpoint_->host.ends_with(".googleapis.com") ||
                    endpoint_->host.ends_with(".googleapis.com."))) {
    throw Error(ErrorCode::kUnsupported, std::string(kUseGs));
  }
  const std::string style = to_lower(config.setting("", "s3.addressing_style"));
  if (!is_one_of(style, {"", "auto", "path", "virtual"})) {
    throw make_error(ErrorCode::kInvalid, "addressing_style is '{}'; use auto, path or virtual",
                     printable(style));
  }
  // AWS's certificates do not cover a bucket with dots in its name.
  path_style_ = style == "path" || (style != "virtual" && (endpoint_ || !is_host_label(bucket_)));
}

bool S3Client::is_aws() const { return !endpoint_ || endpoint_->host.ends_with(".amazonaws.com"); }

std::string S3Client::region() const {
  const std::scoped_lock lock(mutex_);
  return region_.empty() ? "us-east-1" : region_;
}

Url S3Client::address(std::string_view name, const std::string& region) const {
  Url url = endpoint_ ? *endpoint_ : aws_endpoint("s3", region);
  url.path = url.base_path();
  url.query.clear();
  if (path_style_) {
    url.path += '/' + bucket_;
  } else {
    url.host = fmt::format("{}.{}", bucket_, url.host);
    url.authority = fmt::format("{}.{}", bucket_, url.authority);
  }
  if (!name.empty() || !path_style_) url.path += '/' + url_encode(name, "/");
  return url;
}

std::string S3Client::protect(S3Request& request) const {
  if (!uses_crc32c_) return "";
  std::uint32_t crc = 0;
  request.body->scan([&](Bytes piece) { crc = crc32c(piece, crc); });
  // SHA-256 at both ends would cost more than the transfer. The CRC's header is signed.
  if (request.body->size() > kMiB && !ignores_crc32c_) request.payload_hash = kUnsignedPayload;
  return request.headers[kCrcHeader] = crc32c_text(crc);
}

HttpRequest S3Client::prepare(Call& call, const S3Request& request, const std::string& region,
                              std::string_view payload_hash, const Credential& credential) const {
  const Url url = address(request.name, region);
  HttpRequest http{.method = request.method,
                   .url = url.text(),
                   .headers = request.headers,
                   .body = request.body,
                   .limit = request.limit,
                   .into = request.into};
  if (!request.query.empty()) http.url += '?' + encode_query(request.query);
  http.headers["host"] = url.authority;
  if (!session_.anonymous) {
    http.headers["x-amz-content-sha256"] = payload_hash;
    call.hide(sign_v4({request.method, url.path, request.query, payload_hash, region, "s3",
                       session_.server_unix_ms()},
                      credential, http.headers));
  }
  if (request.body != nullptr && request.body->size() > kAskBeforeSending) {
    http.headers["expect"] = "100-continue";
  }
  return http;
}

// A server that has checked the CRC repeats it. Some others accept the header and ignore it.
bool S3Client::confirms_crc32c(const S3Request& request, const HttpResponse& response) {
  const std::string sent = field(request.headers, kCrcHeader);
  if (sent.empty() || response.header(kCrcHeader) == sent) return true;
  if (!ignores_crc32c_.exchange(true)) {
    session_.env.log.info(
        "the server of bucket {} does not confirm CRC32C, so a signed SHA-256 protects uploads, "
        "which is slower",
        bucket_);
  }
  return false;
}

bool S3Client::follow_region(const S3Reply& reply, const std::string& used) {
  const int status = reply.http.status;
  if (status != 301 && status != 307 && status != 400) return false;
  std::string named = reply.http.header("x-amz-bucket-region");
  if (named.empty()) named = reply.xml.document_element().child_value("Region");
  if (!is_region_name(named) || named == used) return false;
  std::string before;
  {
    const std::scoped_lock lock(mutex_);
    before = std::exchange(region_, named);
  }
  if (before != named) {
    session_.env.log.write(before.empty() ? LogLevel::kInfo : LogLevel::kWarning,
                           fmt::format("bucket {0} is in region {1}, not {2}; using {1} (set "
                                       "AWS_REGION={1} to go there directly)",
                                       bucket_, named, used));
  }
  return true;
}

S3Reply S3Client::send(Call& call, const S3Request& request) {
  std::string hash = request.payload_hash.empty() ? sha256_of(request.body) : request.payload_hash;
  int corrections = 0;
  while (true) {
    const Credential credential =
        session_.anonymous ? Credential{"STEPWELL_STORAGE_ANONYMOUS"} : credentials_.get(call);
    const std::string used_region = region();
    const std::int64_t used_offset = session_.clock_offset_ms;
    S3Reply reply{.http = call.send(prepare(call, request, used_region, hash, credential))};
    const HttpResponse& http = reply.http;
    if (http.status != 0) session_.has_reached_store = true;
    session_.learn_date(http);
    if (http.headers.contains("x-guploader-uploadid")) {
      throw call.error(ErrorCode::kUnsupported, kUseGs);
    }
    if (read_reply(request, reply)) {
      if (confirms_crc32c(request, http) || hash != kUnsignedPayload) return reply;
      hash = sha256_of(request.body);
      call.renew();
      continue;
    }
    if (std::ranges::find(request.allow, reply.code) != request.allow.end()) return reply;

    std::string cause =
        call.describe(http, reply.code, reply.xml.document_element().child_value("Message"));
    if (http.ok() && reply.code.empty()) cause += ", but not with what S3 would send";
    if (http.is_transient() || http.status == 409 || is_transient_s3_code(reply.code) ||
        (http.ok() && reply.code.empty())) {
      call.back_off(http, cause);
      if (request.is_settled && request.is_settled()) return {.settled = true};
      continue;
    }
    if (++corrections > kMostCorrections) throw explain(call, request, reply, cause, credential);
    if (follow_region(reply, used_region) || used_offset != session_.clock_offset_ms) continue;
    const bool is_renewed = !session_.anonymous && may_have_expired(reply.code) &&
                            credentials_.replace(call, credential);
    // A request can also grow too old on its way, while this process is suspended.
    if (!is_renewed && reply.code != "RequestTimeTooSkewed") {
      throw explain(call, request, reply, cause, credential);
    }
    call.back_off(http, cause);
  }
}

Error S3Client::explain(const Call& call, const S3Request& request, const S3Reply& reply,
                        const std::string& cause, const Credential& credential) const {
  const auto error = [&](ErrorCode code, std::string_view advice) {
    return call.error(code, fmt::format("{}; {}", cause, advice));
  };
  const std::string& code = reply.code;
  const int status = reply.http.status;
  if (code == "NoSuchBucket" || code == "InvalidBucketName") {
    return error(ErrorCode::kInvalid,
                 fmt::format("there is no bucket '{}': check its name, or create it", bucket_));
  }
  if (may_have_expired(code) || code == "SignatureDoesNotMatch") {
    return error(
        ErrorCode::kDenied,
        fmt::format("the credentials from {} are wrong or have expired", credential.source));
  }
  if (status == 507 || code.find("QuotaExceeded") != std::string::npos) {
    return error(ErrorCode::kNoSpace, "free some space or raise the bucket's quota");
  }
  if (code == "RequestTimeTooSkewed") return error(ErrorCode::kStorage, "set this host's clock");
  if (status == 401 || status == 403 || code == "AccessDenied") {
    if (session_.anonymous) {
      return error(ErrorCode::kDenied,
                   fmt::format("STEPWELL_STORAGE_ANONYMOUS is set, and the public lacks {}",
                               request.permission));
    }
    const std::string_view permission =
        cause.find("kms:") == std::string::npos
            ? request.permission
            : "kms:GenerateDataKey and kms:Decrypt on the bucket's key";
    return error(ErrorCode::kDenied,
                 fmt::format("the credentials from {} need {}", credential.source, permission));
  }
  if ((status >= 300 && status < 400) || code == "AuthorizationHeaderMalformed") {
    return error(ErrorCode::kInvalid,
                 fmt::format("the bucket is not in region {} at this address, and redirects are "
                             "not followed: set AWS_REGION or AWS_ENDPOINT_URL",
                             region()));
  }
  if (status == 501 && request.headers.contains("if-none-match")) {
    return error(ErrorCode::kUnsupported,
                 "a run needs a server with conditional writes (If-None-Match)");
  }
  if (status == 501 || to_lower(cause).find("checksum") != std::string::npos) {
    return error(ErrorCode::kStorage,
                 "if the server lacks CRC32C, set AWS_REQUEST_CHECKSUM_CALCULATION=when_required");
  }
  if (code == "NoSuchKey" && request.name.empty()) {
    return error(ErrorCode::kInvalid,
                 "the endpoint seems to name a bucket itself; give the server's address alone");
  }
  if (code.empty()) return error(ErrorCode::kStorage, "check that this is an S3 endpoint");
  return call.error(ErrorCode::kStorage, cause);
}

}  // namespace stepwell::cloud
