#include "storage/stores/cloud/gcs/gcs_client.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "storage/stores/cloud/gcs/google_credentials.h"

namespace stepwell::cloud {
namespace {

constexpr int kMostNewTokens = 3;

bool is_json_object(std::string_view text) {
  return trimmed(text).starts_with('{') && Json::accept(text);
}

}  // namespace

std::string gcs_message(const HttpResponse& response) {
  if (!is_json_object(response.body)) {
    const bool is_page = trimmed(response.body).starts_with('<');
    return response.ok() || is_page ? "" : response.body;
  }
  const Json body = parse_json(response.body, ErrorCode::kStorage, "the server's answer");
  const auto error = body.find("error");
  if (error == body.end()) return "";
  const auto message = error->find("message");
  return message != error->end() && message->is_string() ? message->get<std::string>() : "";
}

std::string describe_gcs(const Call& call, const HttpResponse& response) {
  return call.describe(response, {}, gcs_message(response));
}

bool is_checksum_refusal(const HttpResponse& response) {
  return response.status == 400 &&
         to_lower(gcs_message(response)).find("crc32c") != std::string::npos;
}

Fields object_resource(const HttpResponse& response) {
  if (!response.ok() || !is_json_object(response.body)) return {};
  Fields fields = json_fields(response.body, ErrorCode::kStorage, "the server's answer");
  return parse_size(field(fields, "size")) ? fields : Fields();
}

GcsClient::GcsClient(Session& session, std::string bucket)
    : session_(session), bucket_(std::move(bucket)), credentials_(fetch_google_credential) {
  constexpr std::string_view kEndpoint = "STEPWELL_GCS_ENDPOINT";
  constexpr std::string_view kEmulator = "STORAGE_EMULATOR_HOST";
  if (session.anonymous) why_anonymous_ = "STEPWELL_STORAGE_ANONYMOUS";
  if (const std::string host = session.variables.get(kEmulator); !host.empty()) {
    const bool has_scheme = host.find("://") != std::string::npos;
    origin_ = Url::parse(has_scheme ? host : "http://" + host, kEmulator).origin();
    why_anonymous_ = kEmulator;
  } else if (const std::string text = session.variables.get(kEndpoint); !text.empty()) {
    const Url url = Url::parse(text, kEndpoint);
    if (url.scheme != "https") {
      throw make_error(ErrorCode::kInvalid,
                       "{} is sent your credentials, so it must use https; for an emulator set {}",
                       kEndpoint, kEmulator);
    }
    origin_ = url.origin();
  }
}

HttpResponse GcsClient::send_once(Call& call, HttpRequest request) {
  request.url.insert(0, origin_);
  HttpResponse response = call.send(request);
  if (response.status != 0) session_.has_reached_store = true;
  return response;
}

HttpResponse GcsClient::send(Call& call, const GcsRequest& request) {
  int new_tokens = 0;
  while (true) {
    HttpRequest http = request.http;
    Credential credential;
    if (why_anonymous_.empty()) {
      credential = credentials_.get(call);
      http.headers["authorization"] = "Bearer " + credential.token;
    }
    HttpResponse response = send_once(call, std::move(http));
    if (response.ok() && (!request.is_sound || request.is_sound(response))) return response;
    if (std::ranges::find(request.allow, response.status) != request.allow.end()) return response;

    std::string cause = describe_gcs(call, response);
    if (response.ok()) cause += ", which is not what was asked for";
    const bool is_renewed = response.status == 401 && why_anonymous_.empty() &&
                            ++new_tokens <= kMostNewTokens &&
                            credentials_.replace(call, credential);
    if (!is_renewed && !response.ok() && !response.is_transient() && response.status != 409 &&
        !is_checksum_refusal(response)) {
      throw explain(call, response, request.permission, credential.source);
    }
    const bool is_too_soon = response.status == 429 && request.changes_object;
    call.back_off(response, cause, std::chrono::seconds(is_too_soon ? 1 : 0));
  }
}

Error GcsClient::explain(const Call& call, const HttpResponse& response,
                         std::string_view permission, std::string_view source) const {
  const std::string cause = describe_gcs(call, response);
  const auto error = [&](ErrorCode code, std::string_view advice) {
    return call.error(code, fmt::format("{}; {}", cause, advice));
  };
  if (response.status == 404) {
    return error(ErrorCode::kInvalid,
                 fmt::format("there is no bucket '{}': check its name, or create it", bucket_));
  }
  if (response.status == 401 || response.status == 403) {
    if (!why_anonymous_.empty()) {
      return error(ErrorCode::kDenied, fmt::format("{} is set, so no credentials were sent, and "
                                                   "the public lacks {}",
                                                   why_anonymous_, permission));
    }
    const std::string message = to_lower(gcs_message(response));
    if (message.find("scope") != std::string::npos ||
        message.starts_with("insufficient permission")) {
      return error(ErrorCode::kDenied,
                   fmt::format("the token from {} has too narrow a scope, whatever its roles are; "
                               "give the VM or node pool the access scope storage-rw",
                               source));
    }
    return error(ErrorCode::kDenied,
                 response.status == 401
                     ? fmt::format("the credentials from {} are wrong or have expired", source)
                     : fmt::format("the credentials from {} need {}", source, permission));
  }
  if (response.status == 507) return error(ErrorCode::kNoSpace, "free some space");
  if (response.status >= 300 && response.status < 400) {
    return error(ErrorCode::kInvalid, "redirects are not followed: check the endpoint");
  }
  return call.error(ErrorCode::kStorage, cause);
}

}  // namespace stepwell::cloud
