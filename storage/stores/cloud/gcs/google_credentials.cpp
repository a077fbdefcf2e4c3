#include "storage/stores/cloud/gcs/google_credentials.h"

#include <algorithm>

#include "base/json.h"
#include "storage/stores/cloud/crypto.h"

namespace stepwell::cloud {
namespace {

constexpr const char* kTokenUrl = "https://oauth2.googleapis.com/token";
constexpr const char* kScope = "https://www.googleapis.com/auth/devstorage.read_write";

Credential from_answer(const Call& call, const std::string& source, const HttpResponse& response) {
  const Fields answer = json_fields(response.body, ErrorCode::kDenied, "the token for " + source);
  Credential credential{.source = source, .token = field(answer, "access_token")};
  if (credential.token.empty()) {
    throw call.error(ErrorCode::kDenied, "the answer has no access_token");
  }
  const auto seconds =
      std::min<std::uint64_t>(parse_size(field(answer, "expires_in")).value_or(3600), 86400);
  credential.expires_unix_ms =
      call.session().server_unix_ms() + static_cast<std::int64_t>(seconds * 1000);
  return credential;
}

std::string required(const Call& call, const Fields& file, std::string_view name) {
  std::string value = field(file, name);
  if (value.empty()) throw call.error(ErrorCode::kInvalid, fmt::format("it has no {}", name));
  return value;
}

Fields service_account_form(Call& call, const Fields& file, const std::string& audience) {
  Json header{{"alg", "RS256"}, {"typ", "JWT"}};
  if (file.contains("private_key_id")) header["kid"] = field(file, "private_key_id");
  const std::int64_t now = call.session().server_unix_ms() / 1000;
  const Json claims{{"iss", required(call, file, "client_email")},
                    {"scope", kScope},
                    {"aud", audience},
                    {"iat", now},
                    {"exp", now + 3600}};
  std::string assertion = base64_url(dump_json(header)) + '.' + base64_url(dump_json(claims));
  const auto signature = sign_rs256(required(call, file, "private_key"), assertion);
  if (!signature)
    throw call.error(ErrorCode::kInvalid, "its private_key is no RSA key in PEM form");
  assertion += '.' + base64_url(*signature);
  call.hide(assertion);
  return {{"grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"}, {"assertion", assertion}};
}

Fields authorized_user_form(Call& call, const Fields& file) {
  Fields form{{"grant_type", "refresh_token"}};
  for (const char* name : {"client_id", "client_secret", "refresh_token"}) {
    form[name] = required(call, file, name);
    call.hide(form[name]);
  }
  return form;
}

Credential from_file(const Call& parent, const std::string& path, std::string_view text) {
  const std::string source = printable(path);
  Call call = parent.step("get credentials from " + source);
  Session& session = call.session();
  const Fields file = json_fields(text, ErrorCode::kInvalid, source);
  const std::string type = required(call, file, "type");
  if (type != "service_account" && type != "authorized_user") {
    throw call.error(ErrorCode::kInvalid,
                     fmt::format("its type '{}' is not supported; use a service account's key, "
                                 "'gcloud auth application-default login' or the machine's own "
                                 "service account",
                                 call.quote(type)));
  }
  const std::string audience = file.contains("token_uri") ? field(file, "token_uri") : kTokenUrl;
  const Url url = Url::parse(audience, "the token_uri in " + source);
  while (true) {
    const std::int64_t offset = session.clock_offset_ms;
    const std::string form =
        encode_query(type == "service_account" ? service_account_form(call, file, audience)
                                               : authorized_user_form(call, file));
    Payload body(bytes_of(form));
    const HttpResponse response =
        call.send({.method = "POST",
                   .url = url.text(),
                   .headers = {{"content-type", "application/x-www-form-urlencoded"}},
                   .body = &body});
    session.learn_date(response);
    if (response.ok()) return from_answer(call, source, response);
    Fields problem;
    if (Json::accept(response.body) && trimmed(response.body).starts_with('{')) {
      problem = json_fields(response.body, ErrorCode::kDenied, "the token server's answer");
    }
    const std::string cause =
        call.describe(response, field(problem, "error"), field(problem, "error_description"));
    if (!response.is_transient() && offset == session.clock_offset_ms) {
      throw call.error(ErrorCode::kDenied,
                       cause + (type == "service_account"
                                    ? "; check that the key has not been deleted or disabled"
                                    : "; run 'gcloud auth application-default login' again"));
    }
    call.back_off(response, cause);
  }
}

std::optional<Credential> from_metadata_server(const Call& parent, bool worked_before) {
  const std::string host = parent.session().variables.get("GCE_METADATA_HOST");
  // By number, because off Google Cloud the server's name can take long not to resolve.
  const Url url =
      Url::parse("http://" + (host.empty() ? "169.254.169.254" : host), "GCE_METADATA_HOST");
  const std::string source = "the metadata server";
  Call call = parent.step("get credentials from " + source);
  HttpRequest request{
      .url = url.origin() + "/", .headers = {{"metadata-flavor", "Google"}}, .direct = true};
  if (!worked_before && !answers_at_all(call, request)) return std::nullopt;
  request.url += "computeMetadata/v1/instance/service-accounts/default/token";
  const HttpResponse response = call.send_until_answered(request);
  if (response.header("metadata-flavor") != "Google") return std::nullopt;
  if (!response.ok()) {
    throw call.error(ErrorCode::kDenied,
                     call.describe(response) + "; give this machine a service account");
  }
  call.session().learn_date(response);
  return from_answer(call, source, response);
}

}  // namespace

Credential fetch_google_credential(const Call& call, bool worked_before) {
  const Variables& variables = call.session().variables;
  constexpr std::string_view kFileVariable = "GOOGLE_APPLICATION_CREDENTIALS";
  if (const std::string path = variables.expand_home(variables.get(kFileVariable)); !path.empty()) {
    return from_file(call, path, read_named_file(path, kFileVariable));
  }
  const std::string folder = variables.get("CLOUDSDK_CONFIG");
  const std::string path = variables.expand_home(folder.empty() ? "~/.config/gcloud" : folder) +
                           "/application_default_credentials.json";
  if (!folder.empty() || variables.has_home()) {
    if (const auto text = read_settings_file(path)) return from_file(call, path, *text);
  }

  const bool skipped = variables.is_true("NO_GCE_CHECK");
  if (!skipped) {
    if (auto found = from_metadata_server(call, worked_before)) return *found;
  }
  throw call.error(
      ErrorCode::kDenied,
      fmt::format("found no Google credentials: {} is not set, {} does not exist, and {}; run "
                  "'gcloud auth application-default login', or for a public bucket set "
                  "STEPWELL_STORAGE_ANONYMOUS=1",
                  kFileVariable, printable(path),
                  skipped ? "NO_GCE_CHECK is set" : "there is no metadata server"));
}

}  // namespace stepwell::cloud
