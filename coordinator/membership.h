#pragma once

#include <stepwell/run_options.h>

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "coordinator/messages.h"
#include "coordinator/pulse.h"
#include "coordinator/roster.h"

namespace stepwell {

// Who is in the job, and who is to blame when it stands still.
class Membership {
 public:
  Membership(int ranks, const Timeouts& timeouts, Instant now);

  [[nodiscard]] const Roster& roster() const { return roster_; }
  [[nodiscard]] const Progress& progress(int rank) const { return member(rank).progress; }

  // Heard from lately.
  [[nodiscard]] bool healthy(int rank, Instant now) const;

  void joined(int rank, std::string host, Instant now);
  void heard(int rank, Instant now);
  void progressed(int rank, Progress progress, Instant now);

  // For a rank that has gone quiet: whether its kernel still acknowledges packets.
  void set_host_answers(int rank, bool answers);

  [[nodiscard]] Problem died(int rank, const std::string& reason) const;
  [[nodiscard]] std::optional<Problem> check_presence(Instant now) const;

  // Whether a wait of stepwell's own is overdue, or will be in `lead` if nothing changes. The ranks
  // in `waiting` are in the program's own collectives, and are not blamed.
  [[nodiscard]] std::optional<Problem> check_progress(Instant now, const std::set<int>& waiting,
                                                      Duration lead = {}) const;

  // Ranks that have finished where others went on, which no waiting can mend.
  [[nodiscard]] std::optional<Problem> check_finished_early() const;

 private:
  struct Member {
    bool joined = false;
    bool host_answers = true;
    Instant heard_at;
    Instant changed_at;
    Progress progress;
  };

  [[nodiscard]] const Member& member(int rank) const {
    return members_[static_cast<std::size_t>(rank)];
  }
  template <typename Test>
  [[nodiscard]] std::vector<int> ranks_where(Test test) const;
  [[nodiscard]] std::int64_t last_step(const std::vector<int>& ranks) const;

  [[nodiscard]] std::optional<Problem> check_absent(Instant now) const;
  [[nodiscard]] std::optional<Problem> check_silent(Instant now) const;
  [[nodiscard]] std::optional<Problem> check_overdue(Instant now,
                                                     const std::set<int>& waiting) const;
  [[nodiscard]] std::optional<Problem> check_behind(Instant now,
                                                    const std::set<int>& waiting) const;
  [[nodiscard]] std::optional<Problem> check_left_loop(Instant now) const;
  [[nodiscard]] std::optional<Problem> check_jammed(Instant now) const;

  Timeouts timeouts_;
  Duration patience_;
  Instant began_;
  Roster roster_;
  std::vector<Member> members_;
};

}  // namespace stepwell
