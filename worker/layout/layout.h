#pragma once

#include "worker/control/rank_link.h"
#include "worker/layout/job_layout.h"
#include "worker/layout/rank_layout.h"

namespace stepwell {

// Keeps the ranks agreed on who holds and who saves each box. All ranks make the same calls.
class Layout {
 public:
  // `roster` is needed on rank 0 only. Throws as `JobLayout` does.
  Layout(RankLink& link, const TrackedState& state, Roster roster);

  // Meets the other ranks, and takes in what has changed on any of them.
  void agree();

  // Meets them only where all can tell that it may be needed. False if this rank's boxes have moved
  // and the others cannot know: then this save must fail, which brings all to the next meeting.
  [[nodiscard]] bool agree_for_save(bool last_save_failed);

  // Differs whenever `duties` may.
  [[nodiscard]] std::uint64_t version() const { return agreements_ + state_.changes(); }
  [[nodiscard]] Duties duties() const { return own_.duties(); }
  [[nodiscard]] bool has_subsets() const { return own_.job_has_subsets(); }

 private:
  RankLink& link_;
  const TrackedState& state_;
  Roster roster_;
  RankLayout own_;
  std::uint64_t agreements_ = 0;
  bool boxes_move_ = false;
};

}  // namespace stepwell
