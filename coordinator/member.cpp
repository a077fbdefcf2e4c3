#include "coordinator/member.h"

#include "base/error.h"

namespace stepwell {

void Member::start(std::int64_t step) {
  STEPWELL_CHECK(generation_ > 0 && (!position_ || position_->step == step));
  position_ = Position{planned_.sums, step};
}

void Member::take_sum() {
  STEPWELL_CHECK(position_ && !has_sum_);
  has_sum_ = true;
}

void Member::return_sum() {
  STEPWELL_CHECK(position_ && has_sum_);
  has_sum_ = false;
  ++position_->sums;
}

void Member::arrive(std::int64_t step) {
  STEPWELL_CHECK(position_ && !has_sum_ && step >= position_->step);
  position_->step = step;
}

to_launch::Ready Member::ready(bool at_step_end) const {
  return {.generation = generation_,
          .position = position_,
          .at_step_end = at_step_end && position_,
          .save_owed = position_ && owes_save_};
}

void Member::follow(const to_member::Plan& plan) {
  STEPWELL_CHECK(plan.generation > generation_);
  STEPWELL_CHECK(position_ ? plan.rank < plan.holders && plan.position == *position_
                           : plan.rank >= plan.holders);
  generation_ = plan.generation;
  planned_ = plan.position;
  has_sum_ = false;
  owes_save_ = plan.save_owed;
}

}  // namespace stepwell
