#pragma once

#include <map>
#include <optional>
#include <string>

#include "storage/stores/cloud/http.h"
#include "storage/stores/cloud/settings.h"

namespace stepwell::cloud {

// The sections of an AWS config or credentials file. Keys are in lower case, and an indented key
// under "s3 =" is "s3.key". Throws kInvalid, naming the line but not quoting it.
using IniSections = std::map<std::string, Fields, std::less<>>;
[[nodiscard]] IniSections parse_aws_ini(std::string_view text, std::string_view path);

// The standard AWS variables, and the config and credentials files as they are now.
class AwsConfig {
 public:
  explicit AwsConfig(const Variables& variables);

  [[nodiscard]] const std::string& profile_name() const { return profile_name_; }

  // Throws kInvalid if there is no such profile, unless it is "default".
  [[nodiscard]] Fields profile(const std::string& name) const;

  // The variable if it is set, else the chosen profile's key.
  [[nodiscard]] std::string setting(std::string_view variable, std::string_view key) const;

  // Empty if none is set.
  [[nodiscard]] std::string region() const;

  // Nothing for AWS itself. `service` is "s3" or "sts".
  [[nodiscard]] std::optional<Url> endpoint(std::string_view service) const;

 private:
  const Variables& variables_;
  std::string config_path_;
  std::string credentials_path_;
  IniSections config_;
  IniSections credentials_;
  std::string profile_name_;
  Fields profile_;
};

// Whether `text` can go into a host name and a signature as a region.
[[nodiscard]] bool is_region_name(std::string_view text);

// "https://s3.eu-west-1.amazonaws.com".
[[nodiscard]] Url aws_endpoint(std::string_view service, std::string_view region);

}  // namespace stepwell::cloud
