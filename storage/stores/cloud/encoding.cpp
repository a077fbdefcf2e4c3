#include "storage/stores/cloud/encoding.h"

#include <fmt/core.h>
#include <openssl/evp.h>

#include <algorithm>
#include <ctime>

namespace stepwell::cloud {
namespace {

constexpr std::string_view kSpaces = " \t\r\n";

// Servers echo tokens cut short or wrapped, so any long enough piece of one counts.
void mark_pieces(std::string_view text, std::string_view secret, std::vector<bool>& hidden) {
  const std::size_t length = std::min<std::size_t>(secret.size(), 16);
  if (length < 6) return;
  for (std::size_t start = 0; start + length <= text.size(); ++start) {
    if (secret.find(text.substr(start, length)) == std::string_view::npos) continue;
    for (std::size_t i = start; i < start + length; ++i) hidden[i] = true;
  }
}

void mark_url_users(std::string_view text, std::vector<bool>& hidden) {
  for (std::size_t scheme = text.find("://"); scheme != std::string_view::npos;
       scheme = text.find("://", scheme + 1)) {
    const std::size_t start = scheme + 3;
    const std::size_t at = text.substr(0, text.find_first_of(" /", start)).rfind('@');
    if (at == std::string_view::npos) continue;
    for (std::size_t i = start; i < at; ++i) hidden[i] = true;
  }
}

}  // namespace

std::string field(const Fields& fields, std::string_view name) {
  const auto found = fields.find(name);
  return found == fields.end() ? std::string() : found->second;
}

std::string form_decode(std::string_view text) { return url_decode(replaced(text, "+", " ")); }

std::string encode_query(const Fields& fields) {
  Fields encoded;
  for (const auto& [name, value] : fields) encoded[url_encode(name)] = url_encode(value);
  std::string query;
  for (const auto& [name, value] : encoded) {
    query += fmt::format("{}{}={}", query.empty() ? "" : "&", name, value);
  }
  return query;
}

std::string base64(std::string_view bytes) {
  std::string text(((bytes.size() + 2) / 3 * 4) + 1, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                  reinterpret_cast<const unsigned char*>(bytes.data()),
                  static_cast<int>(bytes.size()));
  text.pop_back();
  return text;
}

std::string base64_url(std::string_view bytes) {
  std::string text = base64(bytes);
  std::ranges::replace(text, '+', '-');
  std::ranges::replace(text, '/', '_');
  std::erase(text, '=');
  return text;
}

std::optional<std::uint64_t> parse_size(std::string_view text) {
  const std::optional<std::int64_t> number = parse_integer(text);
  if (!number || *number < 0) return std::nullopt;
  return static_cast<std::uint64_t>(*number);
}

std::optional<std::int64_t> parse_iso_time(const std::string& text) {
  std::tm date{};
  const char* rest = strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &date);
  if (rest == nullptr) rest = strptime(text.c_str(), "%Y-%m-%d %H:%M:%S", &date);
  if (rest == nullptr) return std::nullopt;
  while (*rest == '.' || (*rest >= '0' && *rest <= '9')) ++rest;
  std::tm zone{};
  if (*rest != '\0' && std::string_view(rest) != "UTC") {
    rest = strptime(rest, "%z", &zone);
    if (rest == nullptr || *rest != '\0') return std::nullopt;
  }
  return (static_cast<std::int64_t>(timegm(&date)) - zone.tm_gmtoff) * 1000;
}

std::string quotable(std::string_view text, const std::vector<std::string>& secrets) {
  constexpr std::size_t kLongest = 600;
  // Look a little further than is shown, so that no secret is cut too short to be known.
  text = trimmed(text).substr(0, kLongest + 200);
  std::vector<bool> hidden(text.size());
  for (const std::string& secret : secrets) {
    mark_pieces(text, secret, hidden);
    mark_pieces(text, url_encode(secret), hidden);
  }
  mark_url_users(text, hidden);

  std::string line;
  for (std::size_t i = 0; i < std::min(text.size(), kLongest); ++i) {
    if (hidden[i]) {
      if (i == 0 || !hidden[i - 1]) line += "[hidden]";
    } else if (kSpaces.find(text[i]) == std::string_view::npos) {
      line += text[i];
    } else if (!line.ends_with(' ')) {
      line += ' ';
    }
  }
  if (line.ends_with('.')) line.pop_back();
  return printable(text.size() > kLongest ? line + "..." : line);
}

}  // namespace stepwell::cloud
