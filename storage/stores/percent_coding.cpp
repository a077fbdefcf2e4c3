#include "storage/stores/percent_coding.h"

#include <curl/curl.h>

#include <memory>

#include "base/error.h"
#include "base/text.h"

namespace stepwell {
namespace {

std::unique_ptr<char, decltype(&curl_free)> coded_by_curl(char* text) {
  if (text == nullptr) throw Error(ErrorCode::kInvalid, "a name or a token is too long for a URL");
  return {text, curl_free};
}

}  // namespace

std::string url_encode(std::string_view text, std::string_view keep) {
  if (text.empty()) return {};  // a length of 0 asks libcurl to find the end
  std::string encoded =
      coded_by_curl(curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size()))).get();
  for (const char& c : keep) encoded = replaced(encoded, url_encode({&c, 1}), {&c, 1});
  return encoded;
}

std::string url_decode(std::string_view text) {
  if (text.empty()) return {};
  int size = 0;
  const auto decoded =
      coded_by_curl(curl_easy_unescape(nullptr, text.data(), static_cast<int>(text.size()), &size));
  return {decoded.get(), static_cast<std::size_t>(size)};
}

}  // namespace stepwell
