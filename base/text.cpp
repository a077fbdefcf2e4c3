#include "base/text.h"

#include <fmt/ranges.h>
#include <rapidjson/memorystream.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/hex.hpp>
#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/replace.hpp>
#include <cmath>
#include <ctime>
#include <span>

#include "base/env.h"
#include "base/error.h"
#include "base/lines.h"

namespace stepwell {
namespace {

// The length of the well-formed UTF-8 character that starts `text`, or 0.
std::size_t character_length(std::string_view text) {
  rapidjson::MemoryStream input(text.data(), text.size());
  unsigned code = 0;
  return rapidjson::UTF8<>::Decode(input, &code) ? input.Tell() : 0;
}

std::optional<double> seconds_per_unit(std::string_view unit) {
  struct Unit {
    std::string_view names;
    double seconds;
  };
  constexpr std::array<Unit, 5> kUnits{{{" ms msec millisecond milliseconds ", 0.001},
                                        {" s sec secs second seconds ", 1},
                                        {" m min mins minute minutes ", 60},
                                        {" h hr hrs hour hours ", 3600},
                                        {" d day days ", 86400}}};
  const std::string word = fmt::format(" {} ", unit);
  for (const Unit& candidate : kUnits) {
    if (candidate.names.find(word) != std::string_view::npos) return candidate.seconds;
  }
  return std::nullopt;
}

std::string_view take_while(std::string_view& text, std::string_view allowed) {
  const std::string_view taken = text.substr(0, text.find_first_not_of(allowed));
  text.remove_prefix(taken.size());
  return taken;
}

}  // namespace

std::string_view version() noexcept { return STEPWELL_VERSION; }

Duration parse_duration(std::string_view text) {
  constexpr double kMaxSeconds = 10.0 * 365 * 86400;
  const auto refuse = [&] {
    return invalid(
        "'{}' is not a length of time up to 10 years; write it like 500 ms, 30 s, 10 min or 2 h",
        text);
  };
  const std::string lower = to_lower(text);
  std::string_view rest = lower;
  double total = 0;
  bool first = true;
  do {
    take_while(rest, " \t");
    double number = 0;
    const auto [end, failure] = std::from_chars(rest.data(), rest.data() + rest.size(), number);
    if (failure != std::errc() || !(number >= 0)) throw refuse();
    rest.remove_prefix(static_cast<std::size_t>(end - rest.data()));
    take_while(rest, " \t");
    const std::string_view unit = take_while(rest, "abcdefghijklmnopqrstuvwxyz");
    take_while(rest, " \t");
    const bool bare = unit.empty() && first && rest.empty();
    const std::optional<double> scale = bare ? 1.0 : seconds_per_unit(unit);
    if (!scale) throw refuse();
    total += number * *scale;
    first = false;
  } while (!rest.empty());
  if (total > kMaxSeconds) throw refuse();
  return std::chrono::round<Duration>(std::chrono::duration<double>(total));
}

std::string format_duration(Duration duration) {
  const double seconds = to_seconds(duration);
  if (seconds < 0.9995) return fmt::format("{:.3g} ms", seconds * 1000);
  if (seconds < 120) return fmt::format("{:.3g} s", seconds);
  if (seconds < 7200) return fmt::format("{:.3g} min", seconds / 60);
  if (seconds < 172800) return fmt::format("{:.3g} h", seconds / 3600);
  return fmt::format("{:.1f} days", seconds / 86400);
}

std::uint64_t parse_bytes(std::string_view text) {
  const std::string lower = to_lower(text);
  std::string_view rest = lower;
  take_while(rest, " \t");
  double bytes = -1;
  const char* end = std::from_chars(rest.data(), rest.data() + rest.size(), bytes).ptr;
  rest.remove_prefix(static_cast<std::size_t>(end - rest.data()));
  take_while(rest, " \t");
  std::string_view unit = take_while(rest, "abcdefghijklmnopqrstuvwxyz");
  take_while(rest, " \t");
  const std::size_t power = unit.empty() ? 0 : std::string_view("kmgt").find(unit[0]) + 1;
  if (power > 0) unit.remove_prefix(1);
  bytes *= std::pow(unit == "b" ? 1000.0 : 1024.0, static_cast<double>(power));
  const bool known = unit.empty() || unit == "b" || (unit == "ib" && power > 0);
  if (known && rest.empty() && bytes >= 0 && bytes < 0x1p60)
    return static_cast<std::uint64_t>(bytes);
  throw invalid("'{}' is not a size; write it like 512 MiB or 4 GB", text);
}

std::string format_bytes(std::uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  return fmt::format("{:.1f} {}", value, kUnits.at(unit));
}

std::string format_time(std::int64_t unix_ms) {
  const std::time_t seconds = unix_ms / 1000;
  std::tm utc{};
  std::array<char, 64> text{};
  if (gmtime_r(&seconds, &utc) == nullptr) return "an unknown time";
  return {text.data(), std::strftime(text.data(), text.size(), "%Y-%m-%d %H:%M:%S UTC", &utc)};
}

std::string printable(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  while (!text.empty()) {
    const auto lead = static_cast<unsigned char>(text[0]);
    const std::size_t length = character_length(text);
    const bool c0_control = (lead < 0x20 && lead != '\n') || lead == 0x7F;
    const bool c1_control =
        length == 2 && lead == 0xC2 && static_cast<unsigned char>(text[1]) < 0xA0;
    if (length == 0 || c0_control || c1_control) {
      result += fmt::format("\\x{:02x}", lead);
      text.remove_prefix(1);
    } else {
      result += text.substr(0, length);
      text.remove_prefix(length);
    }
  }
  return result;
}

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const std::size_t length = character_length(text);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string to_lower(std::string_view text) {
  return boost::to_lower_copy(std::string(text), std::locale::classic());
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  take_while(text, kSpace);
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string replaced(std::string_view text, std::string_view old, std::string_view with) {
  return boost::replace_all_copy(std::string(text), old, with);
}

std::string to_hex(std::string_view bytes) {
  return boost::algorithm::hex_lower(std::string(bytes));
}

std::optional<std::string> from_hex(std::string_view hex) {
  if (hex.size() % 2 != 0 || hex.find_first_not_of("0123456789abcdef") != std::string::npos) {
    return std::nullopt;
  }
  return boost::algorithm::unhex(std::string(hex));
}

std::string format_ranks(const std::vector<int>& ranks) {
  std::vector<std::string> ranges;
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    ranges.push_back(first == last ? std::to_string(ranks[first])
                                   : fmt::format("{}-{}", ranks[first], ranks[last]));
    first = last + 1;
  }
  return (ranks.size() == 1 ? "rank " : "ranks ") + join(ranges, ", ");
}

std::string format_shape(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::string join(const std::vector<std::string>& items, std::string_view separator,
                 std::size_t limit) {
  std::string text;
  for (std::size_t i = 0; i < std::min(items.size(), limit); ++i) {
    if (i > 0) text += separator;
    text += separator.starts_with('\n') ? one_line(items[i]) : items[i];
  }
  if (items.size() > limit) text += fmt::format("{}and {} more", separator, items.size() - limit);
  return text;
}

}  // namespace stepwell
