#include "storage/run/checksummed_json.h"

#include <stepwell/text.h>

#include "base/error.h"
#include "base/hash.h"

namespace stepwell {
namespace {

constexpr std::string_view kOpening = R"({"checksum":")";
constexpr std::size_t kDigitsAt = kOpening.size() + kHashAlgorithm.size() + 1;
constexpr std::size_t kDigits = 32;
constexpr std::size_t kMaxTaggedHash = 256;

std::string blank_start() { return fmt::format("{}{}", kOpening, Hash{}.tagged()); }

// Whether the digits are right for the text, whatever stands in front of them.
bool digits_hold(std::string_view text) {
  if (text.size() < kDigitsAt + kDigits) return false;
  std::string blanked = blank_start();
  blanked += text.substr(kDigitsAt + kDigits);
  return hash_text(blanked).hex() == text.substr(kDigitsAt, kDigits);
}

}  // namespace

std::string add_checksum(std::string object) {
  STEPWELL_CHECK(object.starts_with('{') && object.ends_with('}'));
  object.replace(0, 1, blank_start() + (object == "{}" ? "\"" : "\","));
  object += '\n';
  object.replace(kDigitsAt, kDigits, hash_text(object).hex());
  return object;
}

void verify_checksum(std::string_view text, std::string_view what) {
  if (!text.starts_with(kOpening)) {
    throw make_error(ErrorCode::kDamaged, "{} {}", what,
                     text.empty() ? "is empty" : "does not start with its checksum");
  }
  std::string_view tagged = text.substr(kOpening.size(), kMaxTaggedHash);
  tagged = tagged.substr(0, tagged.find('"'));
  const std::size_t colon = tagged.find(':');
  const bool ours = colon != std::string_view::npos && tagged.substr(0, colon) == kHashAlgorithm;
  const bool holds = digits_hold(text);
  if (ours && holds) return;
  // Digits that hold under another name mean that the name itself was damaged.
  if (!ours && !holds && colon != std::string_view::npos && colon > 0 &&
      tagged.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_") == colon) {
    throw make_error(ErrorCode::kUnsupported,
                     "{} uses the hash '{}', which stepwell {} does not know; upgrade stepwell",
                     what, tagged.substr(0, colon), version());
  }
  throw make_error(ErrorCode::kDamaged, "{} fails its checksum", what);
}

}  // namespace stepwell
