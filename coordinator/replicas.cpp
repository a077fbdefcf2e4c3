#include "coordinator/replicas.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"

namespace stepwell {
namespace {

constexpr std::size_t kMaxRanksAsked = 4;

}  // namespace

void ReplicaCheck::add(int rank, const std::map<int, std::uint64_t>& digests) {
  for (const auto& [group, digest] : digests) ranks_[group][digest].push_back(rank);
}

bool ReplicaCheck::find_drift() {
  const auto drifted =
      std::ranges::find_if(ranks_, [](const auto& group) { return group.second.size() > 1; });
  if (drifted == ranks_.end()) return false;
  group_ = drifted->first;
  std::vector<std::vector<int>> sides;
  for (auto& [digest, ranks] : drifted->second) {
    std::ranges::sort(ranks);
    sides.push_back(ranks);
  }
  std::ranges::sort(sides, std::greater(), [](const std::vector<int>& ranks) {
    return std::pair(ranks.size(), -ranks.front());
  });
  usual_ = sides.front();
  for (const std::vector<int>& ranks : sides) {
    if (awaited_.size() < kMaxRanksAsked) awaited_.push_back(ranks.front());
    if (&ranks != &sides.front()) odd_.insert(odd_.end(), ranks.begin(), ranks.end());
  }
  std::ranges::sort(awaited_);
  std::ranges::sort(odd_);
  return true;
}

void ReplicaCheck::answered(int rank, const to_master::ReplicaHashes& hashes) {
  if (std::erase(awaited_, rank) == 0) return;
  Hashes& answer = answers_.emplace_back();
  for (std::size_t i = 0; i < hashes.names.size(); ++i) {
    answer.emplace(hashes.names[i], hashes.hashes[i]);
  }
}

Problem ReplicaCheck::drift(const Roster& roster, std::int64_t step) const {
  std::set<std::string> differing;
  for (const Hashes& one : answers_) {
    for (const auto& hash : one) {
      const auto has_it = [&](const Hashes& other) { return other.contains(hash); };
      if (!std::ranges::all_of(answers_, has_it)) differing.insert(hash.first);
    }
  }
  // Where the lists differ, that says more than the names on only one of them.
  if (differing.contains(std::string(kTensorListName))) differing = {std::string(kTensorListName)};
  std::vector<std::string> names;
  names.reserve(differing.size());
  for (const std::string& name : differing) names.push_back("'" + printable(name) + "'");
  return {ErrorCode::kMismatch,
          fmt::format("step {} was not saved, because the replicas have drifted apart: {} and {} "
                      "hold different values of {}. Make every rank apply the same update, or "
                      "track what is meant to differ as per-rank; if the code is right, test that "
                      "host's memory",
                      step, roster.name(odd_), format_ranks(usual_),
                      names.empty() ? "a tensor" : join(names, ", ", 5)),
          odd_};
}

}  // namespace stepwell
