#pragma once

#include <map>
#include <set>

#include "coordinator/messages.h"
#include "coordinator/roster.h"

namespace stepwell {

// Where a job's ranks are, and who holds them up.
struct Diagnosis {
  struct Stack {
    std::vector<int> ranks;
    std::vector<std::string> lines;  // innermost first
  };

  std::string summary;
  std::vector<int> culprits;
  std::vector<Stack> stacks;  // the culprits' first, then the rarest; at most 16
  std::set<int> waiting;      // the ranks that wait for others
};

// Collects the ranks' answers to one Inspect. It keeps each distinct stack once.
class Survey {
 public:
  explicit Survey(int ranks) : answers_(static_cast<std::size_t>(ranks)) {}

  void add(int rank, to_master::Inspection answer, std::int64_t step);
  [[nodiscard]] bool complete() const { return answered_ == answers_.size(); }
  [[nodiscard]] Diagnosis diagnose(const Roster& roster) const;

 private:
  using RanksBy = std::map<std::string, std::vector<int>>;
  struct Answer {
    std::string waits_in;
    std::int64_t step = 0;
    std::vector<to_master::Inspection::Counter> counters;
  };

  // The ranks that have yet to begin a collective that others wait in.
  [[nodiscard]] std::set<int> awaited() const;
  [[nodiscard]] std::string describe_deadlock() const;
  [[nodiscard]] bool some_collective_has_everyone() const;
  [[nodiscard]] std::vector<Diagnosis::Stack> stacks(const std::vector<int>& culprits) const;

  std::vector<std::optional<Answer>> answers_;
  std::size_t answered_ = 0;
  RanksBy places_;
  RanksBy stacks_;
  std::map<int, std::string> other_threads_;  // of the first rank to show each stack
};

}  // namespace stepwell
