#include "launch/hosts.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "base/text_file.h"
#include "base/words.h"

namespace stepwell::launch {
namespace {

constexpr std::size_t kMaxFileBytes = 16 << 20;

bool is_host_name(std::string_view name) {
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_' || c == '@';
  };
  return !name.empty() && name.size() <= 255 && name[0] != '-' &&
         std::ranges::all_of(name, allowed);
}

// Splits at separators, keeping "slots = 2" and "node : 2" as one word each.
std::vector<std::string> words_of(std::string_view line) {
  std::vector<std::string> words;
  for (const std::string_view word : split(line, " \t,;\"'")) {
    const bool joins =
        !words.empty() && (word[0] == '=' || word[0] == ':' || words.back().ends_with('=') ||
                           words.back().ends_with(':'));
    if (!joins) words.emplace_back();
    words.back() += word;
  }
  return words;
}

class HostParser {
 public:
  explicit HostParser(std::string source) : source_(std::move(source)) {}

  void read_line(std::string_view line) {
    ++line_;
    const std::size_t before = entries_.size();
    for (const std::string& word : words_of(line.substr(0, line.find('#')))) {
      const std::size_t equals = word.find('=');
      const bool after_name = entries_.size() > before;
      if (after_name && equals != std::string::npos) {
        read_setting(to_lower(word.substr(0, equals)), word.substr(equals + 1));
      } else if (after_name && whole_number(word)) {
        entries_.back().slots = count(word);
      } else {
        read_name(word);
      }
    }
  }

  [[nodiscard]] std::vector<Host> hosts() const {
    std::vector<Host> merged;
    std::map<std::string, std::size_t> positions;
    int total = 0;
    for (const Host& entry : entries_) {
      total += std::max(entry.slots, 1);
      if (total > kMaxRanks) {
        throw invalid("{} has over {} slots", source_, kMaxRanks);
      }
      const auto [position, is_new] = positions.emplace(to_lower(entry.name), merged.size());
      if (is_new) {
        merged.push_back(entry);
      } else {
        int& slots = merged[position->second].slots;
        slots = std::max(slots, 1) + std::max(entry.slots, 1);
      }
    }
    if (merged.empty()) throw Error(ErrorCode::kInvalid, source_ + " names no host");
    // Where repeats count the slots, a name that comes once has one.
    if (merged.size() < entries_.size()) {
      for (Host& host : merged) host.slots = std::max(host.slots, 1);
    }
    return merged;
  }

 private:
  void read_name(const std::string& word) {
    const std::size_t colon = word.find(':');
    const std::string name = word.substr(0, colon);
    if (!is_host_name(name) || whole_number(name)) {
      throw refuse(fmt::format("'{}' is not a host name", word.substr(0, 100)));
    }
    entries_.push_back({name, colon == std::string::npos ? 0 : count(word.substr(colon + 1))});
  }

  void read_setting(const std::string& key, const std::string& value) {
    int& slots = entries_.back().slots;
    if (key == "slots" || key == "cpu" || key == "count") {
      slots = count(value);
    } else if (key == "max_slots" || key == "max-slots") {
      const int most = count(value);
      slots = slots == 0 ? most : std::min(slots, most);
    } else {
      throw refuse(fmt::format("'{}' is not a known setting", key.substr(0, 100)));
    }
  }

  [[nodiscard]] int count(const std::string& text) const {
    const std::optional<int> number = whole_number(text);
    if (number && *number >= 1 && *number <= kMaxRanks) return *number;
    throw refuse(
        fmt::format("'{}' is not a number of slots from 1 to {}", text.substr(0, 100), kMaxRanks));
  }

  [[nodiscard]] Error refuse(const std::string& what) const {
    return invalid("{}, line {}: {}; write a host as node07, node07:4 or node07 slots=4", source_,
                   line_, what);
  }

  std::string source_;
  int line_ = 0;
  std::vector<Host> entries_;
};

}  // namespace

std::vector<Host> parse_hosts(std::string_view text, const std::string& source) {
  const std::optional<std::string> plain = decode_text(text);
  if (!plain) throw invalid("{} is not text; save it as UTF-8", source);
  HostParser parser(source);
  for (std::string_view rest = *plain; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
    parser.read_line(line);
    rest.remove_prefix(line.size());
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : std::min<std::size_t>(rest.size(), 1));
  }
  return parser.hosts();
}

std::vector<Host> read_hostfile(const std::string& path) {
  const std::optional<std::string> text = read_up_to(path, kMaxFileBytes);
  if (!text) {
    throw invalid("cannot read the hostfile {}: {}", path, errno_text(errno));
  }
  if (text->size() > kMaxFileBytes) {
    throw Error(ErrorCode::kInvalid, path + " is over 16 MiB, too large for a hostfile");
  }
  return parse_hosts(*text, path);
}

std::vector<int> parse_slurm_counts(std::string_view text) {
  std::vector<int> counts;
  for (const std::string_view item : split(text, ",")) {
    const std::vector<std::string_view> parts = split(item, "(x)");
    if (parts.empty() || parts.size() > 2) return {};
    const std::optional<int> count = whole_number(parts[0]);
    const std::optional<int> times = parts.size() == 2 ? whole_number(parts[1]) : 1;
    if (!count || !times || *count < 1 || *times < 1 || *times > kMaxRanks) return {};
    counts.insert(counts.end(), static_cast<std::size_t>(*times), *count);
  }
  return counts;
}

int total_slots(const std::vector<Host>& hosts) {
  int total = 0;
  for (const Host& host : hosts) total += host.slots;
  return total;
}

bool same_host(std::string_view first, std::string_view second) {
  std::string shorter = to_lower(first.substr(first.find('@') + 1));
  std::string longer = to_lower(second.substr(second.find('@') + 1));
  if (shorter.size() > longer.size()) shorter.swap(longer);
  return shorter == longer || longer.starts_with(shorter + ".");
}

}  // namespace stepwell::launch
