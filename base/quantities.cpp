#include "base/quantities.h"

#include <stepwell/error.h>

#include <cmath>

#include "base/text.h"

namespace stepwell {
namespace {

template <typename Number>
std::optional<Number> parse_number(std::string text) {
  std::erase(text, '_');
  if (text.starts_with('+')) text.erase(0, 1);
  const std::optional<Number> number = parse_all<Number>(text);
  return number && std::isfinite(*number) ? number : std::nullopt;
}

// Takes `unit` or its plural off the end of `word`.
bool take_unit(std::string& word, const std::string& unit) {
  if (!word.ends_with(unit) && !word.ends_with(unit + 's')) return false;
  word.erase(word.rfind(unit));
  word.erase(word.find_last_not_of(' ') + 1);
  if (word.empty()) word = "1";
  return true;
}

}  // namespace

std::optional<double> parse_real(const std::string& text) { return parse_number<double>(text); }

std::optional<std::int64_t> parse_whole(const std::string& text) {
  if (const auto exact = parse_number<std::int64_t>(text)) return exact;
  const std::optional<double> number = parse_number<double>(text);
  if (!number || std::abs(*number) > 0x1p53 || *number != std::floor(*number)) return std::nullopt;
  return static_cast<std::int64_t>(*number);
}

std::optional<Duration> parse_time(std::string word) try {
  std::erase(word, '_');
  return parse_duration(word);
} catch (const Error&) {
  return std::nullopt;
}

std::optional<Length> parse_length(std::string word) {
  if (take_unit(word, "epoch")) {
    const std::optional<double> epochs = parse_number<double>(word);
    if (!epochs || *epochs < 0 || *epochs > 1e9) return std::nullopt;
    return Length{.epochs = *epochs};
  }
  if (take_unit(word, "step") || parse_number<double>(word)) {
    const std::optional<std::int64_t> steps = parse_whole(word);
    if (!steps || *steps < 0 || *steps > kMaxSteps) return std::nullopt;
    return Length{.steps = *steps};
  }
  const std::optional<Duration> time = parse_time(word);
  return time ? std::optional(Length{.time = *time}) : std::nullopt;
}

std::int64_t Length::in_steps(std::int64_t steps_per_epoch) const {
  if (epochs == 0) return steps;
  return std::max<std::int64_t>(1, std::llround(epochs * static_cast<double>(steps_per_epoch)));
}

}  // namespace stepwell
