#pragma once

#include "coordinator/regroup_messages.h"

namespace stepwell {

// A member's side of a regroup: how far its state is, and what it still owes. Like Rank, it owns no
// socket, thread or clock.
//
// All rests on one rule: a sum is returned only after a barrier that a rank enters once it has that
// sum. So a member that has not returned a sum which another has, has it in hand.
class Member {
 public:
  // Its generation has started, from storage or by the plan.
  void start(std::int64_t step);

  // Before that barrier, and after it.
  void take_sum();
  void return_sum();

  void arrive(std::int64_t step);

  // A save was in flight, or fell due, when its generation ended. It is made up for at the next
  // step's end, and `take_owed_save` then gives the same answer on every rank.
  void owe_save() { owes_save_ = true; }
  [[nodiscard]] bool take_owed_save() { return std::exchange(owes_save_, false); }

  // What it has to say of its state. The driver adds the rest.
  [[nodiscard]] to_launch::Ready ready(bool at_step_end) const;

  // After CatchUp, in a step's sum: whether it can return the one in hand. If not, the ranks'
  // programs differ.
  [[nodiscard]] bool has_sum() const { return has_sum_; }

  // A sum in hand is dropped, and its step is done again.
  void follow(const to_member::Plan& plan);

  [[nodiscard]] bool has_state() const { return position_.has_value(); }

 private:
  std::int64_t generation_ = 0;
  std::optional<Position> position_;
  Position planned_;
  bool has_sum_ = false;
  bool owes_save_ = false;
};

}  // namespace stepwell
