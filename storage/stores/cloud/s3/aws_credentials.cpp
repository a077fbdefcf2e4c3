#include "storage/stores/cloud/s3/aws_credentials.h"

#include <arpa/inet.h>

#include <pugixml.hpp>

#include "base/text.h"
#include "storage/stores/cloud/crypto.h"
#include "storage/stores/cloud/s3/aws_config.h"
#include "storage/stores/cloud/s3/credential_process.h"
#include "storage/stores/cloud/s3/sigv4.h"

namespace stepwell::cloud {
namespace {

constexpr std::size_t kLongestRoleChain = 8;
// STS also calls a token invalid when it could not reach the issuer in time.
constexpr int kRetriesOfInvalidToken = 6;

// The fields have these names in STS's XML and in the JSON of all other sources.
Credential from_fields(const Call& call, std::string source, const Fields& fields) {
  Credential credential{.source = std::move(source),
                        .key_id = field(fields, "AccessKeyId"),
                        .secret = field(fields, "SecretAccessKey"),
                        .token = field(fields, "SessionToken")};
  if (credential.token.empty()) credential.token = field(fields, "Token");
  if (credential.key_id.empty() || credential.secret.empty()) {
    throw call.error(ErrorCode::kDenied, "the answer has no AccessKeyId or no SecretAccessKey");
  }
  if (const std::string expiration = field(fields, "Expiration"); !expiration.empty()) {
    credential.expires_unix_ms = parse_iso_time(expiration);
    if (!credential.expires_unix_ms) {
      throw call.error(ErrorCode::kDenied,
                       "the Expiration is not a time like 2026-03-01T14:05:09Z");
    }
  }
  return credential;
}

Credential from_json(const Call& call, const std::string& source, std::string_view text) {
  return from_fields(call, source,
                     json_fields(text, ErrorCode::kDenied, "the answer of " + source));
}

Call asking(const Call& call, std::string_view source) {
  return call.step(fmt::format("get credentials from {}", source));
}

std::string body_of_success(Call& call, const HttpRequest& request) {
  HttpResponse response = call.send_until_answered(request);
  if (!response.ok()) throw call.error(ErrorCode::kDenied, call.describe(response));
  return std::move(response.body);
}

// Plain HTTP would show the token to the network, so AWS allows it only to these.
bool is_container_host(const std::string& host) {
  in_addr address{};
  const bool is_loopback =
      inet_pton(AF_INET, host.c_str(), &address) == 1 && ntohl(address.s_addr) >> 24 == 127;
  return is_loopback || host == "localhost" || host == "[::1]" || host == "169.254.170.2" ||
         host == "169.254.170.23" || host == "[fd00:ec2::23]";
}

class Sources {
 public:
  Sources(const Call& call, bool worked_before)
      : call_(call),
        variables_(call.session().variables),
        config_(variables_),
        worked_before_(worked_before) {}

  Credential first() {
    if (auto found = from_environment()) return *found;
    // As in botocore, only a role with credentials of its own to assume it beats web identity.
    const Fields profile = config_.profile(config_.profile_name());
    if (!profile.contains("role_arn") || profile.contains("web_identity_token_file")) {
      if (auto found = from_web_identity()) return *found;
    }
    if (auto found = from_profile(config_.profile_name())) return *found;
    if (auto found = from_container()) return *found;
    if (auto found = from_instance()) return *found;
    throw call_.error(
        ErrorCode::kDenied,
        fmt::format("found no AWS credentials in the environment, profile '{}', web identity, a "
                    "container or an instance role{}; set AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or for a public bucket "
                    "STEPWELL_STORAGE_ANONYMOUS=1",
                    printable(config_.profile_name()), instance_note_));
  }

 private:
  [[nodiscard]] std::optional<Credential> whole_key(Credential key, std::string_view id_name,
                                                    std::string_view secret_name) const {
    if (key.key_id.empty() && key.secret.empty()) return std::nullopt;
    if (!key.key_id.empty() && !key.secret.empty()) return key;
    if (key.key_id.empty()) std::swap(id_name, secret_name);
    throw call_.error(ErrorCode::kInvalid,
                      fmt::format("{} has {} but no {}", key.source, id_name, secret_name));
  }

  [[nodiscard]] std::optional<Credential> from_environment() const {
    return whole_key({"the environment", variables_.get("AWS_ACCESS_KEY_ID"),
                      variables_.get("AWS_SECRET_ACCESS_KEY"), variables_.get("AWS_SESSION_TOKEN")},
                     "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY");
  }

  std::optional<Credential> from_profile(const std::string& name) {
    const Fields profile = config_.profile(name);
    const std::string source = fmt::format("profile '{}'", printable(name));
    auto keys =
        whole_key({source, field(profile, "aws_access_key_id"),
                   field(profile, "aws_secret_access_key"), field(profile, "aws_session_token")},
                  "aws_access_key_id", "aws_secret_access_key");
    // As another profile's source, or its own, a profile gives its keys rather than its role.
    if (keys && roles_followed_ > 0) return keys;
    if (profile.contains("role_arn")) return from_role(source, profile);
    if (keys) return keys;
    if (const std::string command = field(profile, "credential_process"); !command.empty()) {
      const std::string process = "the credential_process of " + source;
      const Call call = asking(call_, process);
      return from_json(call, process, run_credential_process(call, command));
    }
    for (const char* key : {"sso_session", "sso_start_url", "login_session"}) {
      if (!profile.contains(key)) continue;
      throw call_.error(
          ErrorCode::kInvalid,
          fmt::format("{} signs in through SSO or a browser ({}), which stepwell does not do "
                      "itself; use a second profile with 'credential_process = aws configure "
                      "export-credentials --profile {} --format process'",
                      source, key, printable(name)));
    }
    return std::nullopt;
  }

  Credential from_role(const std::string& source, const Fields& profile) {
    const auto refuse = [&](std::string_view why) {
      return call_.error(ErrorCode::kInvalid,
                         fmt::format("{} has a role_arn, but {}", source, why));
    };
    if (++roles_followed_ > kLongestRoleChain) throw refuse("its source_profile goes in a circle");
    if (profile.contains("mfa_serial")) {
      throw refuse("its mfa_serial needs a person; use a credential_process that keeps a session");
    }
    Fields form{{"RoleArn", field(profile, "role_arn")},
                {"RoleSessionName", field(profile, "role_session_name")},
                {"DurationSeconds", field(profile, "duration_seconds")}};
    if (const std::string file = field(profile, "web_identity_token_file"); !file.empty()) {
      return assume_web_role(source, std::move(form), file, "web_identity_token_file");
    }
    const std::string parent = field(profile, "source_profile");
    const std::string kind = to_lower(field(profile, "credential_source"));
    std::optional<Credential> signer;
    if (!parent.empty()) {
      signer = from_profile(parent);
    } else if (kind == "environment") {
      signer = from_environment();
    } else if (kind == "ecscontainer") {
      signer = from_container();
    } else if (kind == "ec2instancemetadata") {
      signer = from_instance();
    }
    if (!signer) throw refuse("no source_profile or credential_source that gives credentials");
    form["Action"] = "AssumeRole";
    form["ExternalId"] = field(profile, "external_id");
    return ask_sts("the role of " + source, std::move(form), signer);
  }

  [[nodiscard]] std::optional<Credential> from_web_identity() const {
    const std::string file = variables_.get("AWS_WEB_IDENTITY_TOKEN_FILE");
    if (file.empty()) return std::nullopt;
    const std::string role = variables_.get("AWS_ROLE_ARN");
    if (role.empty()) {
      throw call_.error(ErrorCode::kInvalid, "AWS_WEB_IDENTITY_TOKEN_FILE needs AWS_ROLE_ARN too");
    }
    return assume_web_role(
        "web identity",
        {{"RoleArn", role}, {"RoleSessionName", variables_.get("AWS_ROLE_SESSION_NAME")}}, file,
        "AWS_WEB_IDENTITY_TOKEN_FILE");
  }

  [[nodiscard]] Credential assume_web_role(const std::string& source, Fields form,
                                           const std::string& file,
                                           std::string_view setting) const {
    form["Action"] = "AssumeRoleWithWebIdentity";
    form["WebIdentityToken"] = trimmed(read_named_file(variables_.expand_home(file), setting));
    return ask_sts(source, std::move(form), std::nullopt);
  }

  [[nodiscard]] Credential ask_sts(const std::string& source, Fields form,
                                   const std::optional<Credential>& signer) const {
    Call call = asking(call_, source);
    Session& session = call.session();
    std::erase_if(form, [](const auto& entry) { return entry.second.empty(); });
    form.try_emplace("RoleSessionName", "stepwell-" + session.env.random_hex(8));
    form["Version"] = "2011-06-15";
    call.hide(field(form, "WebIdentityToken"));
    const std::string region = config_.region().empty() ? "us-east-1" : config_.region();
    const Url url = config_.endpoint("sts").value_or(aws_endpoint("sts", region));
    const std::string text = encode_query(form);
    Payload body(bytes_of(text));
    int invalid_tokens = 0;
    while (true) {
      HttpRequest request{.method = "POST", .url = url.origin() + url.path, .body = &body};
      request.headers = {{"host", url.authority},
                         {"content-type", "application/x-www-form-urlencoded"}};
      const std::int64_t offset = session.clock_offset_ms;
      if (signer) {
        call.hide(signer->secret);
        call.hide(signer->token);
        call.hide(sign_v4(
            {"POST", url.path, {}, to_hex(sha256(text)), region, "sts", session.server_unix_ms()},
            *signer, request.headers));
      }
      const HttpResponse response = call.send(request);
      session.learn_date(response);
      pugi::xml_document xml;
      xml.load_buffer(response.body.data(), response.body.size());
      const auto find = [&](std::string_view name) {
        return xml.find_node([&](pugi::xml_node node) { return node.name() == name; });
      };
      if (response.ok()) {
        Fields fields;
        for (const pugi::xml_node node : find("Credentials")) {
          fields[node.name()] = trimmed(node.child_value());
        }
        return from_fields(call, source, fields);
      }
      const std::string code = find("Code").child_value();
      const std::string cause = call.describe(response, code, find("Message").child_value());
      const bool may_pass =
          response.is_transient() || code == "Throttling" || code == "IDPCommunicationError" ||
          (code == "InvalidIdentityToken" && ++invalid_tokens <= kRetriesOfInvalidToken);
      if (!may_pass && offset == session.clock_offset_ms) {
        throw call.error(ErrorCode::kDenied,
                         fmt::format("{}; {} must allow sts:{}", cause, printable(form["RoleArn"]),
                                     form["Action"]));
      }
      call.back_off(response, cause);
    }
  }

  [[nodiscard]] std::optional<Credential> from_container() const {
    const std::string relative = variables_.get("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
    const std::string full = variables_.get("AWS_CONTAINER_CREDENTIALS_FULL_URI");
    if (relative.empty() && full.empty()) return std::nullopt;
    const std::string_view setting = relative.empty() ? "AWS_CONTAINER_CREDENTIALS_FULL_URI"
                                                      : "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI";
    const Url url =
        Url::parse(relative.empty() ? full : "http://169.254.170.2" + relative, setting);
    const std::string source = "the container";
    Call call = asking(call_, source);
    if (url.scheme != "https" && !is_container_host(url.host)) {
      throw call.error(
          ErrorCode::kInvalid,
          fmt::format("{} must use https, loopback or the container agent's address", setting));
    }
    std::string token = variables_.get("AWS_CONTAINER_AUTHORIZATION_TOKEN");
    constexpr std::string_view kTokenFile = "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE";
    if (const std::string file = variables_.get(kTokenFile); !file.empty()) {
      token = trimmed(read_named_file(file, kTokenFile));
    }
    const HttpRequest request{.url = url.text(),
                              .headers = {{"authorization", token}},
                              .direct = is_container_host(url.host)};
    return from_json(call, source, body_of_success(call, request));
  }

  std::optional<Credential> from_instance() {
    if (variables_.is_true("AWS_EC2_METADATA_DISABLED")) {
      instance_note_ = " (AWS_EC2_METADATA_DISABLED is set)";
      return std::nullopt;
    }
    constexpr std::string_view kSetting = "AWS_EC2_METADATA_SERVICE_ENDPOINT";
    std::string address = config_.setting(kSetting, "ec2_metadata_service_endpoint");
    if (address.empty()) {
      const std::string mode = config_.setting("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE",
                                               "ec2_metadata_service_endpoint_mode");
      address = to_lower(mode) == "ipv6" ? "http://[fd00:ec2::254]" : "http://169.254.169.254";
    }
    const Url url = Url::parse(address, kSetting);
    const std::string base = url.origin() + url.base_path();
    const std::string source = "the instance role";
    Call call = asking(call_, source);
    const HttpRequest ask_token{.method = "PUT",
                                .url = base + "/latest/api/token",
                                .headers = {{"x-aws-ec2-metadata-token-ttl-seconds", "300"}},
                                .direct = true};
    if (!worked_before_ && !answers_at_all(call, ask_token)) {
      instance_note_ = fmt::format(" (no metadata service at {})", url.authority);
      return std::nullopt;
    }
    HttpRequest request{.url = base + "/latest/meta-data/iam/security-credentials/",
                        .direct = true};
    request.headers["x-aws-ec2-metadata-token"] = trimmed(body_of_success(call, ask_token));
    const HttpResponse roles = call.send_until_answered(request);
    if (roles.status == 404) {
      instance_note_ = " (this instance has none)";
      return std::nullopt;
    }
    if (!roles.ok()) throw call.error(ErrorCode::kDenied, call.describe(roles));
    request.url += url_encode(trimmed(roles.body.substr(0, roles.body.find('\n'))), "+=,@");
    return from_json(call, source, body_of_success(call, request));
  }

  const Call& call_;
  const Variables& variables_;
  AwsConfig config_;
  bool worked_before_;
  std::size_t roles_followed_ = 0;
  std::string instance_note_;
};

}  // namespace

Credential fetch_aws_credential(const Call& call, bool worked_before) {
  return Sources(call, worked_before).first();
}

}  // namespace stepwell::cloud
