#include <pwd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <filesystem>

#include "base/error.h"
#include "base/machine.h"
#include "base/text.h"
#include "storage/stores/cloud/cloud_store.h"
#include "storage/stores/percent_coding.h"
#include "storage/stores/posix/posix_store.h"
#include "storage/stores/store.h"

namespace stepwell {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kForms = "a folder, s3://bucket/prefix or gs://bucket/prefix";

// A refused URL can hold a password or a signature.
std::string without_secrets(std::string_view location) {
  std::string shown(location);
  const std::size_t colon = shown.find(':');
  if (colon == std::string::npos) return printable(shown);
  const std::size_t at = shown.rfind('@');
  const std::size_t host = shown.find_first_not_of('/', colon + 1);
  if (at != std::string::npos && at > host) shown.replace(host, at - host, "...");
  const std::size_t query = shown.find('?');
  return printable(query == std::string::npos ? shown : shown.substr(0, query) + "?...");
}

[[noreturn]] void refuse(std::string_view location, std::string_view why) {
  throw make_error(ErrorCode::kInvalid, "the location '{}' {}", without_secrets(location), why);
}

// The scheme that stepwell has for the same service; empty if there is none.
std::string_view own_scheme(std::string_view scheme) {
  if (scheme == "s3" || scheme == "s3a" || scheme == "s3n") return "s3";
  if (scheme == "gs" || scheme == "gcs") return "gs";
  return {};
}

void refuse_windows_path(std::string_view location) {
  const bool drive = location.size() >= 2 && location[1] == ':' &&
                     std::isalpha(static_cast<unsigned char>(location[0])) != 0 &&
                     (location.size() == 2 || location[2] == '/');
  if (drive || location.find('\\') != std::string_view::npos) {
    refuse(location,
           "is a Windows path; write it with forward slashes as this machine sees it, such as "
           "runs/a or /mnt/c/runs/a");
  }
}

// Slips that would otherwise quietly make a local folder called "s3:".
void refuse_mistyped_url(std::string_view location) {
  const std::size_t end = std::min(location.find(':'), location.find("//"));
  if (end == std::string_view::npos) return;
  const std::string word = to_lower(location.substr(0, end));
  // Path libraries turn s3://bucket into /current/folder/s3:/bucket.
  const bool joined = word.find('/') != std::string::npos && location.substr(end, 2) == ":/";
  const std::string_view scheme = own_scheme(joined ? word.substr(word.rfind('/') + 1) : word);
  if (!scheme.empty()) {
    std::string_view rest = location.substr(end);
    rest.remove_prefix(std::min(rest.size(), rest.find_first_not_of(":/")));
    refuse(location, fmt::format("looks like a mistyped URL; write {}",
                                 without_secrets(fmt::format("{}://{}", scheme, rest))));
  }
  if (!joined && location.substr(end, 2) == ":/") {
    refuse(location, fmt::format("looks like a URL or a path on another host; use {}", kForms));
  }
}

std::string path_of_file_url(std::string_view location) {
  std::string_view rest = location.substr(std::string_view("file:").size());
  if (rest.starts_with("//")) rest.remove_prefix(rest.starts_with("//localhost/") ? 11 : 2);
  if (!rest.starts_with('/')) {
    refuse(location, "needs three slashes and an absolute path, as in file:///data/run");
  }
  refuse_windows_path(rest.substr(1));
  // Codes of control characters stay as they are written.
  return url_decode(replaced(replaced(rest, "%0", "%250"), "%1", "%251"));
}

std::string expand_home(std::string_view location) {
  if (!location.starts_with('~')) return std::string(location);
  const std::size_t slash = std::min(location.find('/'), location.size());
  const std::string user(location.substr(1, slash - 1));
  std::optional<std::string> home;
  if (user.empty()) {
    home = environment_variable("HOME");
    if (!home) refuse(location, "starts with ~, but HOME is not set; give the full path");
  } else {
    passwd record{};
    passwd* found = nullptr;
    std::array<char, 16384> strings{};
    getpwnam_r(user.c_str(), &record, strings.data(), strings.size(), &found);
    if (found == nullptr) refuse(location, "names the home of an unknown user; give the full path");
    home = record.pw_dir;
  }
  return home->append(location.substr(slash));
}

std::string absolute_folder(std::string_view location, const std::string& given) {
  std::error_code failure;
  fs::path path = fs::absolute(given, failure);
  // After a link, ".." is not the folder that the text suggests.
  if (!failure && std::find(path.begin(), path.end(), "..") != path.end()) {
    path = fs::weakly_canonical(path, failure);
  }
  if (failure) {
    refuse(location, fmt::format("cannot be resolved: {}; give the full path", failure.message()));
  }
  path = path.lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  for (fs::path above = path; above.has_relative_path(); above = above.parent_path()) {
    const fs::file_status status = fs::status(above, failure);
    if (fs::is_directory(status)) break;
    if (!fs::exists(status)) continue;
    refuse(location, above == path ? "is a file; give the run's folder"
                                   : fmt::format("lies below {}, which is a file; give a folder",
                                                 printable(above.string())));
  }
  return path;
}

std::shared_ptr<Store> open_url(std::string_view location, const std::string& scheme,
                                const Env& env) {
  const std::string_view path = location.substr(location.find("://") + 3);
  if (scheme == "s3") return open_s3_store(path, env);
  if (scheme == "gs") return open_gcs_store(path, env);
  if (!own_scheme(scheme).empty()) {
    refuse(location, fmt::format("has an unknown scheme; write {}:// instead", own_scheme(scheme)));
  }
  if (scheme == "http" || scheme == "https") {
    refuse(location, fmt::format("has an unknown scheme; use {}, and name an S3-compatible server "
                                 "in AWS_ENDPOINT_URL",
                                 kForms));
  }
  refuse(location, fmt::format("has an unknown scheme; use {}", kForms));
}

}  // namespace

std::shared_ptr<Store> open_store(std::string_view location, const Env& env) {
  if (location.find_first_not_of(" \t\r\n") == std::string_view::npos) {
    throw make_error(ErrorCode::kInvalid, "the run's location is empty; give {}", kForms);
  }
  if (std::any_of(location.begin(), location.end(), [](unsigned char c) { return c < ' '; })) {
    refuse(location, "holds a control character, such as a line's end; remove it");
  }
  refuse_windows_path(location);
  if (to_lower(location.substr(0, 5)) == "file:") {
    return open_posix_store(absolute_folder(location, path_of_file_url(location)), env);
  }
  const std::size_t scheme_end = location.find("://");
  if (scheme_end != std::string_view::npos && location.find('/') > scheme_end) {
    return open_url(location, to_lower(location.substr(0, scheme_end)), env);
  }
  refuse_mistyped_url(location);
  return open_posix_store(absolute_folder(location, expand_home(location)), env);
}

}  // namespace stepwell
