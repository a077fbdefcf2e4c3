#include "coordinator/handshake.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/text.h"

namespace stepwell {
namespace {

constexpr std::size_t kMaxLines = 10;
// If every rank differs, all their lists of tensors would not fit in one place.
constexpr std::size_t kMaxKindsAsked = 16;
constexpr std::string_view kSubsetHint =
    " If ranks are meant to hold different tensors, as pipeline stages do, track those as a subset "
    "(stepwell.Subset in Python).";

std::string value_of(const Settings& settings, const std::string& key) {
  const auto found = settings.find(key);
  return found == settings.end() ? "(none)" : found->second;
}

std::set<std::string> differing_keys(const std::vector<Facts>& facts, Settings Facts::* part) {
  std::set<std::string> keys;
  const Settings& first = facts.front().*part;
  for (const Facts& other : facts) {
    for (const auto& [key, value] : other.*part) {
      if (value_of(first, key) != value) keys.insert(key);
    }
    for (const auto& [key, value] : first) {
      if (!(other.*part).contains(key)) keys.insert(key);
    }
  }
  return keys;
}

const char* has(const std::vector<int>& ranks) { return ranks.size() == 1 ? "has" : "have"; }

}  // namespace

std::vector<std::vector<int>> group_ranks(const std::vector<std::string>& values) {
  std::vector<std::vector<int>> groups;
  std::unordered_map<std::string_view, std::size_t> index;
  for (std::size_t rank = 0; rank < values.size(); ++rank) {
    const auto [place, added] = index.try_emplace(values[rank], groups.size());
    if (added) groups.emplace_back();
    groups[place->second].push_back(static_cast<int>(rank));
  }
  std::stable_sort(groups.begin(), groups.end(),
                   [](const auto& a, const auto& b) { return a.size() > b.size(); });
  return groups;
}

std::optional<std::string> describe_odd_ranks(const Roster& roster, const std::string& what,
                                              const std::vector<std::string>& values) {
  const auto groups = group_ranks(values);
  if (groups.size() < 2) return std::nullopt;
  const auto value = [&](const std::vector<int>& group) {
    return values[static_cast<std::size_t>(group.front())];
  };
  std::vector<std::string> odd;
  for (std::size_t i = 1; i < groups.size(); ++i) {
    odd.push_back(
        fmt::format("{} {} {} {}", roster.name(groups[i]), has(groups[i]), what, value(groups[i])));
  }
  return fmt::format("{}; {} {} {}", join(odd, "; ", 4), format_ranks(groups[0]), has(groups[0]),
                     value(groups[0]));
}

Handshake::Handshake(const std::vector<std::string>& digests) : groups_(group_ranks(digests)) {}

std::vector<int> Handshake::ranks_to_ask() const {
  std::vector<int> ranks;
  if (groups_.size() < 2) return ranks;
  ranks.resize(std::min(groups_.size(), kMaxKindsAsked));
  for (std::size_t i = 0; i < ranks.size(); ++i) ranks[i] = groups_[i].front();
  return ranks;
}

Problem Handshake::explain(const Roster& roster, const std::vector<Facts>& facts) const {
  std::vector<std::string> lines;
  bool names_differ = false;
  for (const auto part : {&Facts::versions, &Facts::settings, &Facts::tensors}) {
    for (const std::string& key : differing_keys(facts, part)) {
      const auto lacks_it = [&](const Facts& one) { return !(one.*part).contains(key); };
      if (part == &Facts::tensors && std::ranges::any_of(facts, lacks_it)) names_differ = true;
      if (lines.size() >= kMaxLines) {
        lines.emplace_back();  // only counted
        continue;
      }
      std::vector<std::string> values(roster.hosts.size());
      for (std::size_t group = 0; group < groups_.size(); ++group) {
        const std::string value =
            group < facts.size() ? value_of(facts[group].*part, key) : "(not asked)";
        for (const int rank : groups_[group]) values[static_cast<std::size_t>(rank)] = value;
      }
      const std::string what = part == &Facts::tensors ? "tensor " + key : key;
      lines.push_back(describe_odd_ranks(roster, what, values).value_or(what));
    }
  }
  Problem problem{ErrorCode::kMismatch,
                  fmt::format("the ranks disagree, so nothing was started:\n  {}\nGive every rank "
                              "the same software, config and data.{}",
                              join(lines, "\n  ", kMaxLines), names_differ ? kSubsetHint : "")};
  for (std::size_t group = 1; group < groups_.size(); ++group) {
    problem.culprits.insert(problem.culprits.end(), groups_[group].begin(), groups_[group].end());
  }
  std::sort(problem.culprits.begin(), problem.culprits.end());
  return problem;
}

}  // namespace stepwell
