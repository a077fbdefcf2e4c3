#include <fmt/ranges.h>
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/text.h"
#include "base/words.h"
#include "tools/config/fields.h"

namespace stepwell::config {
namespace {

using Kind = YamlNode::Kind;

// In lower case and without spaces around it; empty for all but a scalar.
std::string word_of(const YamlNode& node) { return to_lower(trimmed(node.text)); }

std::string exact_text(Duration time) {
  return fmt::format("{} s", std::chrono::duration<double>(time).count());
}

// Empty if there is no such user.
std::string home_of(const std::string& user) {
  const char* home = user.empty() ? std::getenv("HOME") : nullptr;
  if (home != nullptr) return home;
  const passwd* entry = user.empty() ? getpwuid(getuid()) : getpwnam(user.c_str());
  return entry != nullptr ? entry->pw_dir : "";
}

}  // namespace

Error Fields::wrong(const std::string& key, const YamlNode& value, std::string_view need) const {
  std::string found = fmt::format("'{:.80}'", value.text);
  if (value.kind == Kind::kNull) found = "nothing";
  if (value.kind == Kind::kList) found = fmt::format("a list of {}", value.items.size());
  if (value.kind == Kind::kMap) found = "a map";
  return error(key, fmt::format("must be {}, not {}", need, found));
}

// A single value counts as a list of one.
std::vector<YamlNode::Pointer> Fields::items(const std::string& key) const {
  return value(key).kind == Kind::kList ? value(key).items : std::vector{fields_.at(key).value};
}

std::string Fields::to_text(const std::string& key, const YamlNode& node) const {
  if (node.text.empty() || node.text.find('\0') != std::string::npos)
    throw wrong(key, node, "some text");
  if (node.text.starts_with("“") || node.text.starts_with("‘")) {
    throw wrong(key, node, "in plain quotes or none");
  }
  return node.text;
}

double Fields::to_number(const std::string& key, const YamlNode& node, Range range) const {
  const std::optional<double> number = parse_real(word_of(node));
  if (!number || !range.contains(*number)) throw wrong(key, node, range.words);
  return *number;
}

std::int64_t Fields::to_integer(const std::string& key, const YamlNode& node, std::int64_t min,
                                std::int64_t max) const {
  const std::optional<std::int64_t> number = parse_whole(word_of(node));
  if (!number || *number < min || *number > max) {
    throw wrong(key, node, fmt::format("a whole number from {} to {}", min, max));
  }
  return *number;
}

bool Fields::is(const std::string& key, std::string_view word) {
  if (!has(key) || word_of(value(key)) != word) return false;
  resolved_[key] = word;
  return true;
}

std::int64_t Fields::read_integer(const std::string& key, std::int64_t fallback, std::int64_t min,
                                  std::int64_t max) {
  const std::int64_t number = has(key) ? to_integer(key, value(key), min, max) : fallback;
  // A default outside the range stands for "not set".
  if (number >= min) resolved_[key] = std::to_string(number);
  return number;
}

void Fields::integers(const std::string& key, std::vector<std::int64_t>& target, std::int64_t min,
                      std::int64_t max) {
  if (has(key)) {
    target.clear();
    for (const auto& item : items(key)) target.push_back(to_integer(key, *item, min, max));
  }
  resolved_[key] = fmt::format("[{}]", fmt::join(target, ", "));
}

void Fields::number(const std::string& key, double& target, Range range) {
  if (has(key)) target = to_number(key, value(key), range);
  resolved_[key] = fmt::format("{}", target);
}

void Fields::numbers(const std::string& key, std::initializer_list<double*> targets, Range range) {
  if (has(key) && items(key).size() != targets.size()) {
    throw wrong(key, value(key), fmt::format("a list of {} numbers", targets.size()));
  }
  std::vector<double> all;
  for (double* target : targets) {
    if (has(key)) *target = to_number(key, *items(key)[all.size()], range);
    all.push_back(*target);
  }
  resolved_[key] = fmt::format("[{}]", fmt::join(all, ", "));
}

void Fields::flag(const std::string& key, bool& target) {
  if (has(key)) {
    target = is(key, "true") || is(key, "yes") || is(key, "on") || is(key, "1");
    if (!target && !is(key, "false") && !is(key, "no") && !is(key, "off") && !is(key, "0")) {
      throw wrong(key, value(key), "true or false");
    }
  }
  resolved_[key] = target ? "true" : "false";
}

void Fields::text(const std::string& key, std::string& target) {
  if (has(key)) target = to_text(key, value(key));
  if (!target.empty()) resolved_[key] = yaml_quoted(target);
}

void Fields::texts(const std::string& key, std::vector<std::string>& target) {
  if (!has(key)) return;
  target.clear();
  std::vector<std::string> quoted;
  for (const auto& item : items(key)) {
    target.push_back(to_text(key, *item));
    quoted.push_back(yaml_quoted(target.back()));
  }
  if (!target.empty()) resolved_[key] = fmt::format("[{}]", fmt::join(quoted, ", "));
}

void Fields::duration(const std::string& key, Duration& target, Duration min) {
  if (has(key)) {
    const std::optional<Duration> time = parse_time(word_of(value(key)));
    if (!time || *time < min) {
      throw wrong(key, value(key),
                  fmt::format("a time such as 30 s, 10 min or 2 h, from {} to 10 years",
                              format_duration(min)));
    }
    target = *time;
  }
  resolved_[key] = exact_text(target);
}

void Fields::bytes(const std::string& key, std::uint64_t& target) {
  if (has(key)) {
    const std::string word = word_of(value(key));
    try {
      target = parse_bytes(word);
    } catch (const Error&) {
      throw wrong(key, value(key), "a size such as 512 MiB or 4 GB");
    }
  }
  resolved_[key] = std::to_string(target);
}

void Fields::length(const std::string& key, Length& target, bool allow_time) {
  if (has(key)) {
    const std::optional<Length> length = parse_length(word_of(value(key)));
    if (!length || (length->time.count() > 0 && !allow_time)) {
      throw wrong(key, value(key),
                  allow_time ? "a length such as 500 steps, 1 epoch or 10 min"
                             : "a length such as 500 steps or 1 epoch");
    }
    target = *length;
  }
  resolved_[key] = fmt::format("{} steps", target.steps);
  if (target.epochs > 0)
    resolved_[key] = fmt::format("{} epoch{}", target.epochs, target.epochs == 1 ? "" : "s");
  if (target.time.count() > 0) resolved_[key] = exact_text(target.time);
}

std::string_view Fields::choice(const std::string& key,
                                std::initializer_list<std::string_view> choices) {
  for (const std::string_view word : choices) {
    if (!has(key) || is(key, word)) {
      resolved_[key] = word;
      return word;
    }
  }
  throw wrong(key, value(key), fmt::format("{}", fmt::join(choices, " or ")));
}

std::string Fields::location(const std::string& key) const {
  if (!has(key)) return "";
  std::string text = to_text(key, value(key));
  if (!text.starts_with('~')) return text;
  const std::size_t slash = std::min(text.find('/'), text.size());
  const std::string home = home_of(text.substr(1, slash - 1));
  if (home.empty()) {
    throw error(key,
                fmt::format("starts with {}, which is nobody's home folder; write the full path",
                            text.substr(0, slash)));
  }
  return home + text.substr(slash);
}

void Fields::path(const std::string& key, std::filesystem::path& target) {
  if (!has(key)) return;
  const std::string text = location(key);
  if (text.find("://") != std::string::npos) throw wrong(key, value(key), "a local file");
  if (text.starts_with("\\\\") || text.find(":\\") == 1 || text.find(":/") == 1) {
    throw error(
        key, fmt::format("is the Windows path '{}'; write the file's path on this machine", text));
  }
  target = std::filesystem::absolute(fields_.at(key).origin.folder / text);
  resolved_[key] = yaml_quoted(target.string());
}

}  // namespace stepwell::config
