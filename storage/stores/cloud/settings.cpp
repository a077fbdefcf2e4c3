#include "storage/stores/cloud/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "base/bytes.h"
#include "base/error.h"
#include "base/text.h"
#include "base/text_file.h"

namespace stepwell::cloud {
namespace {

constexpr std::uint64_t kLargestFile = 16 * kMiB;

std::string home_of_user() {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 16 * kKiB> buffer{};
  getpwuid_r(geteuid(), &entry, buffer.data(), buffer.size(), &found);
  return found != nullptr ? found->pw_dir : "/";
}

}  // namespace

Variables Variables::of_process() {
  Fields values;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (equals != std::string_view::npos) {
      values.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return Variables(std::move(values));
}

std::string Variables::get(std::string_view name) const {
  return std::string(trimmed(field(values_, name)));
}

bool Variables::is_true(std::string_view name) const {
  const std::string value = to_lower(get(name));
  if (value == "1" || value == "true" || value == "yes" || value == "on") return true;
  if (value.empty() || value == "0" || value == "false" || value == "no" || value == "off") {
    return false;
  }
  throw make_error(ErrorCode::kInvalid, "{} is '{}'; set it to true or false", name,
                   printable(value));
}

std::string Variables::expand_home(const std::string& path) const {
  if (!path.starts_with("~/")) return path;
  const std::string home = get("HOME");
  return (home.empty() ? home_of_user() : home) + path.substr(1);
}

bool Variables::has_home() const { return access(expand_home("~/").c_str(), X_OK) == 0; }

std::optional<std::string> read_settings_file(const std::string& path) {
  const auto unreadable = [&](std::string_view why) {
    return make_error(ErrorCode::kInvalid, "cannot read {}: {}", printable(path), why);
  };
  const std::optional<std::string> bytes = read_up_to(path, kLargestFile);
  if (!bytes && (errno == ENOENT || errno == ENOTDIR || errno == ENAMETOOLONG)) return std::nullopt;
  if (!bytes) throw unreadable(errno_text(errno));
  if (bytes->size() > kLargestFile) throw unreadable("it is larger than 16 MiB");
  if (std::optional<std::string> text = decode_text(*bytes)) return text;
  throw unreadable("it is not text; save it as UTF-8");
}

std::string read_named_file(const std::string& path, std::string_view setting) {
  if (std::optional<std::string> text = read_settings_file(path)) return std::move(*text);
  // People put the secret itself where its file's name belongs.
  if (path.size() > 255 || path.starts_with('{') || path.starts_with("eyJ")) {
    throw make_error(ErrorCode::kInvalid, "{} must be a file's path, not its content", setting);
  }
  throw make_error(ErrorCode::kInvalid, "{} names {}, which does not exist", setting,
                   printable(path));
}

}  // namespace stepwell::cloud
