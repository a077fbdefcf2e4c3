#include <algorithm>
#include <set>

#include "base/error.h"
#include "tools/sweep/plan.h"

namespace stepwell::sweep {
namespace {

bool is_inert(std::string_view value) {
  return std::ranges::all_of(value, [](unsigned char c) {
    return std::isalnum(c) != 0 || c > 127 ||
           std::string_view("._-+/:,=@%").find(static_cast<char>(c)) != std::string_view::npos;
  });
}

// In one pass, so that a value is never searched for names itself.
std::string filled(const std::string& word, const Settings& values, std::set<std::string>& used) {
  const bool script = word.find_first_of(" \t\n;|&") != std::string::npos;
  std::string result;
  for (std::size_t at = 0; at < word.size(); ++at) {
    const bool opens = word[at] == '{' && (at == 0 || word[at - 1] != '$');
    const std::size_t end = opens ? word.find('}', at) : std::string::npos;
    const auto value =
        end == std::string::npos ? values.end() : values.find(word.substr(at + 1, end - at - 1));
    if (value == values.end()) {
      result += word[at];
      continue;
    }
    if (script && !is_inert(value->second)) {
      throw invalid(
          "{{{}}} is '{:.80}', which a shell could take for code inside '{:.80}'; pass it as a "
          "word of its own, or read STEPWELL_RUN or STEPWELL_PARAMS",
          value->first, value->second, word);
    }
    result += value->second;
    used.insert(value->first);
    at = end;
  }
  return result;
}

}  // namespace

std::vector<std::string> command_words(const std::vector<std::string>& pattern,
                                       const Settings& params, const Settings& others) {
  Settings values = params;
  values.insert(others.begin(), others.end());
  std::set<std::string> used;
  std::vector<std::string> words;
  words.reserve(pattern.size() + params.size());
  for (const std::string& word : pattern) words.push_back(filled(word, values, used));
  for (const auto& [key, value] : params) {
    if (!used.contains(key)) words.push_back(fmt::format("{}={}", key, value));
  }
  return words;
}

}  // namespace stepwell::sweep
