#pragma once

#include <stepwell/keep.h>

#include <optional>
#include <string>
#include <vector>

#include "coordinator/messages.h"
#include "coordinator/roster.h"

namespace stepwell {

// What must be equal on all ranks, in the order in which differences are shown.
struct Facts {
  Settings versions;
  Settings settings;
  Settings tensors;
};

// Ranks first send only a digest of their facts. One rank for each of the commonest digests is then
// asked for the facts themselves, which keeps a large job's handshake small.
class Handshake {
 public:
  explicit Handshake(const std::vector<std::string>& digests);

  // Empty if all ranks agree.
  [[nodiscard]] std::vector<int> ranks_to_ask() const;

  // Names the odd ranks, with both values. `facts` is in the order of `ranks_to_ask`.
  [[nodiscard]] Problem explain(const Roster& roster, const std::vector<Facts>& facts) const;

 private:
  std::vector<std::vector<int>> groups_;
};

// The ranks that share each value. The largest group is first; of equal ones, the lowest rank's.
[[nodiscard]] std::vector<std::vector<int>> group_ranks(const std::vector<std::string>& values);

// "rank 2 (node07) has keras 2.3.1; ranks 0-1 have 2.2.4", or nothing if all values are equal.
[[nodiscard]] std::optional<std::string> describe_odd_ranks(const Roster& roster,
                                                            const std::string& what,
                                                            const std::vector<std::string>& values);

}  // namespace stepwell
