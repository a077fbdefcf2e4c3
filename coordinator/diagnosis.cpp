#include "coordinator/diagnosis.h"

#include <fmt/core.h>

#include <algorithm>
#include <sstream>

#include "base/text.h"

namespace stepwell {
namespace {

constexpr std::size_t kMostStacks = 16;
constexpr std::size_t kMostPlaces = 4;

// "rank 5 is", "ranks 0-2 are", "999 ranks are".
std::string subject(const std::vector<int>& ranks, std::string_view one, std::string_view many) {
  const std::string who =
      ranks.size() > 8 ? fmt::format("{} ranks", ranks.size()) : format_ranks(ranks);
  return fmt::format("{} {}", who, ranks.size() == 1 ? one : many);
}

// The culprits' first and then the rarest, since that is where the fault is.
std::vector<std::pair<std::string, std::vector<int>>> suspects_first(
    const std::map<std::string, std::vector<int>>& groups, const std::vector<int>& culprits) {
  std::vector<std::pair<std::string, std::vector<int>>> sorted(groups.begin(), groups.end());
  for (auto& [text, ranks] : sorted) std::ranges::sort(ranks);
  std::ranges::sort(sorted, {}, [&](const auto& group) {
    const int first = group.second.front();
    return std::tuple(!std::ranges::binary_search(culprits, first), group.second.size(), first);
  });
  return sorted;
}

std::string who_is_where(const std::map<std::string, std::vector<int>>& places,
                         const std::vector<int>& culprits = {}) {
  std::vector<std::string> parts;
  for (const auto& [place, ranks] : suspects_first(places, culprits)) {
    parts.push_back(fmt::format("{} in {}", subject(ranks, "is", "are"), place));
  }
  return join(parts, "; ", kMostPlaces);
}

void add_lines(std::vector<std::string>& lines, const std::string& text) {
  std::istringstream in(text);
  for (std::string line; std::getline(in, line);) lines.push_back(line);
}

bool is_point_to_point(const std::string& operation) {
  const std::string name = to_lower(operation);
  return std::ranges::any_of(std::array{"send", "recv", "wait", "probe", "test"},
                             [&](const char* word) { return name.find(word) != name.npos; });
}

}  // namespace

void Survey::add(int rank, to_master::Inspection answer, std::int64_t step) {
  std::optional<Answer>& slot = answers_[static_cast<std::size_t>(rank)];
  if (slot) return;
  ++answered_;
  slot = {std::move(answer.waits_in), step, std::move(answer.counters)};
  if (answer.stack.empty()) return;
  places_[answer.place].push_back(rank);
  std::vector<int>& ranks = stacks_[answer.stack];
  if (ranks.empty()) other_threads_[rank] = std::move(answer.other_threads);
  ranks.push_back(rank);
}

std::set<int> Survey::awaited() const {
  std::map<std::string, std::int64_t> wanted;  // by group
  for (const auto& answer : answers_) {
    if (!answer || answer->waits_in.empty()) continue;
    for (const auto& counter : answer->counters) {
      if (counter.pending)
        wanted[counter.group] = std::max(wanted[counter.group], *counter.pending);
    }
  }
  std::set<int> ranks;
  for (std::size_t rank = 0; rank < answers_.size(); ++rank) {
    if (!answers_[rank]) continue;
    for (const auto& counter : answers_[rank]->counters) {
      const auto found = wanted.find(counter.group);
      if (found != wanted.end() && counter.begun < found->second)
        ranks.insert(static_cast<int>(rank));
    }
  }
  return ranks;
}

// Such a collective lacks nobody, so only the network can hold it up.
bool Survey::some_collective_has_everyone() const {
  struct Group {
    int members = 0;
    std::int64_t begun_by_all = std::numeric_limits<std::int64_t>::max();
    std::map<std::int64_t, std::set<std::string>> pending;
  };
  std::map<std::string, Group> groups;
  for (const auto& answer : answers_) {
    for (const auto& counter : answer->counters) {
      Group& group = groups[counter.group];
      ++group.members;
      group.begun_by_all = std::min(group.begun_by_all, counter.begun);
      if (counter.pending) group.pending[*counter.pending].insert(counter.operation);
    }
  }
  return std::ranges::any_of(groups, [](const auto& named) {
    const Group& group = named.second;
    return group.members > 1 && !group.pending.empty() &&
           group.pending.begin()->first <= group.begun_by_all &&
           group.pending.begin()->second.size() == 1;
  });
}

// Every rank has answered, and waits.
std::string Survey::describe_deadlock() const {
  RanksBy waits;
  std::set<std::string> calls;
  bool counted = false;
  bool point_to_point = true;
  for (std::size_t rank = 0; rank < answers_.size(); ++rank) {
    const Answer& answer = *answers_[rank];
    std::string wait = answer.waits_in;
    const auto counter = std::ranges::find_if(
        answer.counters, [](const auto& each) { return each.pending.has_value(); });
    if (counter != answer.counters.end()) {
      counted = true;
      wait = fmt::format("{} (number {} of process group {})", counter->operation,
                         *counter->pending, counter->group);
    }
    point_to_point = point_to_point && is_point_to_point(answer.waits_in);
    calls.insert(wait);
    waits[fmt::format("{} at step {}", wait, answer.step)].push_back(static_cast<int>(rank));
  }
  std::string_view verdict =
      "in calls that do not match, so look for a collective that only some ranks make";
  if (point_to_point) {
    verdict =
        "to send or receive, which no counter tells apart: their calls do not match, or the "
        "network between them is down";
  } else if (counted && some_collective_has_everyone()) {
    verdict = "and no rank is missing from the collective, so check the network that carries it";
  } else if (!counted && calls.size() == 1) {
    verdict = "in the same call, so check the network that carries it, and that its sizes agree";
  }
  return fmt::format("all ranks wait, {}: {}", verdict, who_is_where(waits));
}

std::vector<Diagnosis::Stack> Survey::stacks(const std::vector<int>& culprits) const {
  auto groups = suspects_first(stacks_, culprits);
  groups.resize(std::min(groups.size(), kMostStacks));
  std::vector<Diagnosis::Stack> stacks;
  for (auto& [text, ranks] : groups) {
    Diagnosis::Stack& stack = stacks.emplace_back(Diagnosis::Stack{std::move(ranks)});
    add_lines(stack.lines, text);
    add_lines(stack.lines, other_threads_.at(stacks_.at(text).front()));
  }
  return stacks;
}

Diagnosis Survey::diagnose(const Roster& roster) const {
  Diagnosis diagnosis;
  std::vector<int> mute;
  std::set<std::string> waits;
  for (int rank = 0; rank < roster.size(); ++rank) {
    const std::optional<Answer>& answer = answers_[static_cast<std::size_t>(rank)];
    if (!answer) {
      mute.push_back(rank);
    } else if (answer->waits_in.empty()) {
      diagnosis.culprits.push_back(rank);
    } else {
      diagnosis.waiting.insert(rank);
      waits.insert(answer->waits_in);
    }
  }
  std::vector<int>& culprits = diagnosis.culprits;
  const std::set<int> behind = awaited();
  if (std::ranges::any_of(culprits, [&](int rank) { return behind.contains(rank); })) {
    std::erase_if(culprits, [&](int rank) { return !behind.contains(rank); });
  }

  std::vector<std::string> parts;
  if (diagnosis.waiting.empty() || roster.size() == 1) {
    culprits.clear();
    if (roster.size() > 1) parts.emplace_back("no rank is seen to wait in a collective");
  } else if (culprits.empty()) {
    // A rank that is late with its answer may be waiting too.
    parts.push_back(mute.empty() ? describe_deadlock() : "all ranks that answer wait for others");
  } else {
    parts.push_back(fmt::format(
        "{} in {} for {}",
        subject({diagnosis.waiting.begin(), diagnosis.waiting.end()}, "waits", "wait"),
        join({waits.begin(), waits.end()}, " or ", kMostPlaces), roster.name(culprits)));
  }
  if (!places_.empty()) parts.push_back(who_is_where(places_, culprits));
  if (!mute.empty()) parts.push_back(subject(mute, "does", "do") + " not answer");
  diagnosis.summary = join(parts, "; ");
  diagnosis.stacks = stacks(culprits);
  return diagnosis;
}

}  // namespace stepwell
