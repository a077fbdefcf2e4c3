#pragma once

#include <memory>
#include <string>
#include <vector>

#include "coordinator/roster.h"
#include "tools/doctor/findings.h"
#include "tools/doctor/scratch.h"
#include "transport/communicator.h"

namespace stepwell {

// The checks that take several ranks. All ranks make the same calls; only rank 0's findings count.
// A wait past its deadline throws kRankFailed.
class RankChecks {
 public:
  static constexpr Duration kPatience = std::chrono::minutes(5);

  RankChecks(const Group& group, Env env, const Interruption& interruption);

  // Rank 0's `message`. `extra` is for when it has long work to do first.
  [[nodiscard]] std::string share(std::string message, const std::string& what,
                                  Duration extra = {});

  [[nodiscard]] std::vector<std::string> gather(const std::string& message,
                                                const std::string& what);

  // Comes first, as it learns the roster.
  void check_software(Findings& findings);
  [[nodiscard]] const Roster& roster() const { return roster_; }

  // Who sees rank 0's marker, and a race between those who do. `scratch` is null on a rank that
  // could not open the location, and `why_not` says why.
  void check_storage(Scratch* scratch, const std::string& why_not, Findings& findings);

  void check_allreduce(Findings& findings);

  // Puts what each rank has found by itself at the head of `findings`, a line for each check.
  void merge(const Findings& own, Findings& findings);

  // After a failure, so that nothing waits for the other ranks any more.
  void abandon() { communicator_->mark_broken(); }

 private:
  [[nodiscard]] Poll deadline_for(const std::string& what, Duration extra = {}) const;
  void race(Scratch* scratch, const std::vector<int>& racers, Findings& findings);
  [[nodiscard]] double time_sum(Reduce reduce, bool& right);

  Env env_;
  const Interruption& interruption_;
  int rank_;
  std::shared_ptr<Communicator> communicator_;
  Roster roster_;
};

}  // namespace stepwell
