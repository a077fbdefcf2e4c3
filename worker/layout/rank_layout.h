#pragma once

#include "worker/layout/messages.h"
#include "worker/tracked_state.h"

namespace stepwell {

// Boxes that the same ranks hold, in the same order on each of them.
struct SharedBoxes {
  int holders = 0;
  std::vector<const Tracked*> boxes;
};

// What a rank does at a save with its tensors that are not replicated.
struct Duties {
  std::vector<const Tracked*> saved;
  std::map<int, SharedBoxes> compared;  // by group
  bool subsets = false;                 // other ranks may have other names

  // Set for format 2. On rank 0 it has the tensors and tilings of all but the replicated ones.
  std::shared_ptr<const Manifest> tiled{};
};

// What one rank holds, and what was agreed about it.
class RankLayout {
 public:
  RankLayout(const TrackedState& state, int rank) : state_(state), rank_(rank) {}

  // Takes in the tensors that are tracked now.
  void refresh();

  // Whether parts have come or gone that all ranks track, so that all know it.
  [[nodiscard]] bool common_names_changed() const { return common_hash_ != agreed_common_hash_; }

  // Whether `duties` can go by the last agreement.
  [[nodiscard]] bool fits_agreement() const {
    return !assignment_.binding || hash_ == agreed_hash_;
  }

  [[nodiscard]] bool is_bound() const { return assignment_.binding; }
  [[nodiscard]] bool declares_subset() const { return summary_.subset; }
  [[nodiscard]] bool job_has_subsets() const { return assignment_.subsets; }

  [[nodiscard]] HoldingsSummary summary() const;
  [[nodiscard]] Holdings holdings(HoldingsWanted wanted) const;
  void adopt(Assignment assignment, Manifest tiled = {});

  [[nodiscard]] Duties duties() const;

 private:
  const TrackedState& state_;
  int rank_;
  std::optional<std::uint64_t> changes_;
  Holdings holdings_;
  std::vector<std::vector<const Tracked*>> boxes_;  // by held tensor, and by region if it has parts
  std::vector<const Tracked*> unshared_;            // per-rank values, and tensors with no elements
  HoldingsSummary summary_;
  Hash hash_;
  Hash common_hash_;

  Assignment assignment_;
  std::shared_ptr<const Manifest> tiled_;
  Hash agreed_hash_;
  Hash agreed_common_hash_;
};

}  // namespace stepwell
