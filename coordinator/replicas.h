#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "coordinator/messages.h"
#include "coordinator/roster.h"

namespace stepwell {

// Compared like a tensor, since the list can change after the handshake.
inline constexpr std::string_view kTensorListName = "the list of tracked tensors";

// Compares the ranks' digests of what they hold in common at one save.
class ReplicaCheck {
 public:
  void add(int rank, const std::map<int, std::uint64_t>& digests);

  // Once all ranks are added. True if some group has drifted apart.
  [[nodiscard]] bool find_drift();

  // That group, and the ranks in it whose hashes are needed to name the tensors.
  [[nodiscard]] int group() const { return group_; }
  [[nodiscard]] const std::vector<int>& awaited() const { return awaited_; }
  void answered(int rank, const to_master::ReplicaHashes& hashes);

  // Names the tensors as far as the answers so far can.
  [[nodiscard]] Problem drift(const Roster& roster, std::int64_t step) const;

 private:
  using Hashes = std::set<std::pair<std::string, std::uint64_t>>;

  std::map<int, std::map<std::uint64_t, std::vector<int>>> ranks_;  // by group and digest
  int group_ = 0;
  std::vector<int> usual_;
  std::vector<int> odd_;
  std::vector<int> awaited_;
  std::vector<Hashes> answers_;
};

}  // namespace stepwell
