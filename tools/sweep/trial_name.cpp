#include "base/hash.h"
#include "base/text.h"
#include "base/words.h"
#include "tools/sweep/plan.h"

namespace stepwell::sweep {
namespace {

constexpr std::size_t kLongestName = 120;
constexpr std::size_t kNameHashDigits = 12;

bool is_name_letter(char c) {
  return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '.' || c == '_' || c == '-';
}

// Each stretch of other characters becomes one underscore, or goes if it is at an end.
std::string simplified(std::string_view text) {
  std::string plain;
  bool gap = false;
  for (const char c : to_lower(text)) {
    if (is_name_letter(c)) plain += gap && !plain.empty() ? std::string{'_', c} : std::string{c};
    gap = !is_name_letter(c);
  }
  return plain;
}

}  // namespace

std::string trial_name(const Settings& params) {
  std::string name;
  std::string exact;
  bool lossless = true;
  for (const auto& [key, value] : params) {
    std::string short_key = simplified(key);
    short_key.erase(0, short_key.find_first_not_of("-."));
    lossless = lossless && short_key == key && simplified(value) == value && !value.ends_with('.');
    name += fmt::format("{}{}={}", name.empty() ? "" : ",", short_key, simplified(value));
    exact += fmt::format("{}:{}{}:{}", key.size(), key, value.size(), value);
  }
  if (lossless && name.size() <= kLongestName) return name;
  // This last part has no '=', so the name cannot be that of a trial without a hash.
  return fmt::format("{},{}", name.substr(0, kLongestName),
                     hash_text(exact).hex().substr(0, kNameHashDigits));
}

}  // namespace stepwell::sweep
