#include "tools/sweep/score.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/text_file.h"
#include "base/words.h"

namespace stepwell::sweep {
namespace {

constexpr std::array<std::pair<std::string_view, double>, 3> kNonFinite{
    {{"NaN", NAN}, {"Infinity", INFINITY}, {"-Infinity", -INFINITY}}};

// Python writes these words bare, which JSON forbids.
std::string quote_non_finite(std::string_view line) {
  std::string json;
  bool in_string = false;
  while (!line.empty()) {
    const auto* match = std::ranges::find_if(
        kNonFinite, [&](const auto& known) { return line.starts_with(known.first); });
    if (!in_string && match != kNonFinite.end()) {
      json += fmt::format("\"{}\"", match->first);
      line.remove_prefix(match->first.size());
      continue;
    }
    if (line[0] == '"') in_string = !in_string;
    const std::string_view taken = line.substr(0, line[0] == '\\' ? 2 : 1);
    json += taken;
    line.remove_prefix(taken.size());
  }
  return json;
}

std::optional<double> number_of(const nlohmann::json& value) {
  if (value.is_number()) return value.get<double>();
  for (const auto& [word, number] : kNonFinite) {
    if (value.is_string() && value.get<std::string>() == word) return number;
  }
  return std::nullopt;
}

}  // namespace

void ScoreReader::feed(std::string_view output) {
  for (const char c : output) {
    if (c == '\n' || c == '\r') {
      if (!current_.empty()) last_.swap(current_);
      current_.clear();
    } else if (current_.empty() ? c != ' ' && c != '\t' : current_.size() <= kMaxLineBytes) {
      current_ += c;
    }
  }
}

Score ScoreReader::score() const {
  const std::string& whole = current_.empty() ? last_ : current_;
  const std::string line = decode_text(whole).value_or(whole);
  if (!line.starts_with('{')) {
    if (!trimmed(line).ends_with('}')) return {};
    return {{}, "the last line is no score; print the JSON object on one line, with nothing else"};
  }
  if (whole.size() > kMaxLineBytes) {
    return {{}, "the last line is longer than 1 MiB, so it was not read as a score"};
  }
  const auto json = nlohmann::json::parse(quote_non_finite(line), nullptr, false);
  if (!json.is_object()) {
    return {{},
            fmt::format("the last line is not JSON, so it is no score (in Python, print "
                        "json.dumps(score)): {}",
                        line.substr(0, 200))};
  }
  Score score;
  for (const auto& [name, value] : json.items()) {
    if (const std::optional<double> number = number_of(value)) {
      score.metrics[name] = *number;
    } else if (score.warning.empty()) {
      score.warning = fmt::format("a score holds only numbers, so '{}' is left out", name);
    }
  }
  return score;
}

}  // namespace stepwell::sweep
