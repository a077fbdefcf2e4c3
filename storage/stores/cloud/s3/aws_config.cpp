#include "storage/stores/cloud/s3/aws_config.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace stepwell::cloud {
namespace {

std::string_view without_comment(std::string_view value) {
  for (std::size_t i = 1; i < value.size(); ++i) {
    const bool after_space = value[i - 1] == ' ' || value[i - 1] == '\t';
    if (after_space && (value[i] == '#' || value[i] == ';')) return trimmed(value.substr(0, i));
  }
  return trimmed(value);
}

std::string_view without_quotes(std::string_view text) {
  const bool quoted = text.size() >= 2 && (text[0] == '"' || text[0] == '\'') &&
                      text.find(text[0], 1) == text.size() - 1;
  return quoted ? text.substr(1, text.size() - 2) : text;
}

// `profile  "my name"` as `profile my name`.
std::string section_name(std::string_view text) {
  text = trimmed(text);
  const std::size_t space = text.find_first_of(" \t");
  if (space == std::string_view::npos) return std::string(text);
  return fmt::format("{} {}", text.substr(0, space), without_quotes(trimmed(text.substr(space))));
}

IniSections read_ini(const Variables& variables, std::string_view name, const std::string& path) {
  if (variables.get(name).empty() && !variables.has_home()) return {};
  return parse_aws_ini(read_settings_file(path).value_or(""), path);
}

std::string path_setting(const Variables& variables, std::string_view name, const char* usual) {
  const std::string path = variables.get(name);
  return variables.expand_home(path.empty() ? usual : path);
}

}  // namespace

IniSections parse_aws_ini(std::string_view text, std::string_view path) {
  IniSections sections;
  Fields* section = nullptr;
  std::string parent;  // the last key, if it had no value
  std::size_t parent_indent = 0;
  for (int number = 1; !text.empty(); ++number) {
    const std::string_view raw = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(raw.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<std::size_t>(text.size(), 1));
    const std::string_view line = trimmed(raw);
    if (line.empty() || line[0] == '#' || line[0] == ';') continue;

    const std::size_t end = line[0] == '[' ? line.find(']') : line.find_first_of("=:");
    if (end == std::string_view::npos || (line[0] != '[' && section == nullptr)) {
      throw make_error(ErrorCode::kInvalid,
                       "line {} of {} is neither a [section] nor a 'key = value' inside one",
                       number, printable(path));
    }
    if (line[0] == '[') {
      section = &sections[section_name(line.substr(1, end - 1))];
      parent.clear();
      continue;
    }
    const std::string key = to_lower(trimmed(line.substr(0, end)));
    const std::string_view rest = line.substr(end + 1);
    // A command keeps its own quotes and its "#".
    const std::string_view value =
        key == "credential_process" ? trimmed(rest) : without_quotes(without_comment(rest));
    const std::size_t indent = raw.find_first_not_of(" \t");
    if (!parent.empty() && indent > parent_indent) {
      (*section)[fmt::format("{}.{}", parent, key)] = value;
    } else {
      (*section)[key] = value;
      parent = value.empty() ? key : "";
      parent_indent = indent;
    }
  }
  return sections;
}

AwsConfig::AwsConfig(const Variables& variables)
    : variables_(variables),
      config_path_(path_setting(variables, "AWS_CONFIG_FILE", "~/.aws/config")),
      credentials_path_(
          path_setting(variables, "AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")),
      config_(read_ini(variables, "AWS_CONFIG_FILE", config_path_)),
      credentials_(read_ini(variables, "AWS_SHARED_CREDENTIALS_FILE", credentials_path_)),
      profile_name_(variables.get("AWS_PROFILE")) {
  if (profile_name_.empty()) profile_name_ = variables.get("AWS_DEFAULT_PROFILE");
  if (profile_name_.empty()) profile_name_ = "default";
  profile_ = profile(profile_name_);
}

Fields AwsConfig::profile(const std::string& name) const {
  Fields merged;
  bool exists = name == "default";
  const auto add = [&](const IniSections& file, const std::string& section) {
    const auto found = file.find(section);
    if (found == file.end()) return;
    exists = true;
    merged.insert(found->second.begin(), found->second.end());
  };
  add(credentials_, name);
  add(config_, "profile " + name);
  if (name == "default") add(config_, name);
  if (!exists) {
    throw make_error(ErrorCode::kInvalid,
                     "there is no AWS profile '{0}': {1} has no [profile {0}] and {2} has no [{0}]",
                     printable(name), printable(config_path_), printable(credentials_path_));
  }
  return merged;
}

std::string AwsConfig::setting(std::string_view variable, std::string_view key) const {
  const std::string value = variables_.get(variable);
  return value.empty() ? field(profile_, key) : value;
}

std::string AwsConfig::region() const {
  std::string region = variables_.get("AWS_REGION");
  if (region.empty()) region = setting("AWS_DEFAULT_REGION", "region");
  if (!region.empty() && !is_region_name(region)) {
    throw make_error(ErrorCode::kInvalid, "'{}' is no AWS region; write one such as eu-west-1",
                     quotable(region, {}));
  }
  return region;
}

std::optional<Url> AwsConfig::endpoint(std::string_view service) const {
  if (to_lower(setting("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "ignore_configured_endpoint_urls")) ==
      "true") {
    return std::nullopt;
  }
  const char* own_variable = service == "s3" ? "AWS_ENDPOINT_URL_S3" : "AWS_ENDPOINT_URL_STS";
  for (const char* variable : {own_variable, "AWS_ENDPOINT_URL"}) {
    const std::string text = variables_.get(variable);
    if (!text.empty()) return Url::parse(text, variable);
  }
  const std::string key = fmt::format("{}.endpoint_url", service);
  std::string text;
  if (const std::string name = field(profile_, "services"); !name.empty()) {
    const auto services = config_.find("services " + name);
    if (services == config_.end()) {
      throw make_error(ErrorCode::kInvalid, "{} has no [services {}], which profile '{}' names",
                       printable(config_path_), printable(name), printable(profile_name_));
    }
    text = field(services->second, key);
  }
  // Many vendors' guides nest the endpoint in the profile. Ignoring it would send the data to AWS.
  if (text.empty()) text = field(profile_, key);
  if (text.empty()) text = field(profile_, "endpoint_url");
  if (text.empty()) return std::nullopt;
  return Url::parse(text,
                    fmt::format("the endpoint_url of profile '{}'", printable(profile_name_)));
}

bool is_region_name(std::string_view text) {
  return !text.empty() && text.size() < 64 && url_encode(text) == text &&
         text.find_first_of(".~") == std::string_view::npos;
}

Url aws_endpoint(std::string_view service, std::string_view region) {
  std::string_view domain = "amazonaws.com";
  if (region.starts_with("cn-")) domain = "amazonaws.com.cn";
  if (region.starts_with("eusc-")) domain = "amazonaws.eu";
  return Url::parse(fmt::format("https://{}.{}.{}", service, region, domain), "the AWS region");
}

}  // namespace stepwell::cloud
