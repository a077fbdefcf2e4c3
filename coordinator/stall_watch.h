#pragma once

#include <deque>

#include "coordinator/actions.h"
#include "coordinator/membership.h"

namespace stepwell {

struct Stall {
  std::int64_t step = 0;
  Duration length{0};   // since the last step or declared work ended
  Diagnosis diagnosis;  // empty for the first moment
};

// Notices that no step ends, asks the ranks where they are, and says when that must end the job.
class StallWatch {
 public:
  // `members` and `out` must outlive this object.
  StallWatch(const Timeouts& timeouts, const Membership& members, Actions& out, Instant now);

  void begin_training(Instant now);
  void observe(int rank, const to_master::Beat& beat, Instant now);
  void receive(int rank, to_master::Inspection answer, Instant now);

  // Leads to action::Inspected.
  void inspect() { asked_by_user_ = true; }
  void stop_requested();

  void tick(Instant now);

  // Set once the ranks' progress, or the lack of it, must end the job.
  [[nodiscard]] const std::optional<Problem>& verdict() const { return verdict_; }

  // A rank that fails by its framework's timeout was only waiting for the culprit.
  void pass_blame_on(Problem& problem, int rank, Instant now);

  [[nodiscard]] std::optional<Stall> stall(Instant now) const;

 private:
  // One round of asking all ranks.
  struct Look {
    to_rank::Inspect question;
    Instant began;
    Survey survey;
    bool for_user = false;
    bool outdated = false;  // a step has ended since
    std::optional<Instant> framework_deadline{};
    Duration least_timeout = Duration::max();
  };

  void restart(Instant now);
  [[nodiscard]] Duration usual_step() const;
  [[nodiscard]] bool excused() const;
  [[nodiscard]] bool past_step_timeout(Instant now) const;
  [[nodiscard]] bool past_framework_deadline(Instant now) const;
  void look_if_due(Instant now);
  void conclude(Instant now);
  void tell(Instant now);
  void tell_whom_the_stop_awaits();
  void log_stacks();
  void fail(Problem problem, Instant now);
  [[nodiscard]] std::string standstill(Instant now) const;

  Timeouts timeouts_;
  const Membership& members_;
  Actions& out_;
  Duration answer_time_;

  bool training_ = false;
  std::int64_t step_ = 0;
  std::vector<std::int64_t> batches_;  // by rank
  std::deque<Duration> recent_steps_;
  Instant stepped_at_;
  Instant quiet_since_;  // also moved on by declared work and saves
  bool stalled_ = false;
  bool stop_wanted_ = false;

  std::optional<Look> look_;
  std::int64_t looks_ = 0;
  bool asked_by_user_ = false;
  Instant next_look_ = Instant::max();
  std::optional<Instant> stacks_asked_at_;
  std::optional<Instant> framework_deadline_;
  Diagnosis diagnosis_;
  bool stacks_logged_ = false;
  std::optional<Problem> verdict_;
  std::optional<Stall> final_stall_;
};

}  // namespace stepwell
