// Which members a rendezvous gives up: by their deadlines, and by what they say of each other.
#include <algorithm>

#include "base/error.h"
#include "base/words.h"
#include "coordinator/rendezvous.h"

namespace stepwell {
namespace {

// For a member that only waited for the culprit to hear that its generation is over.
constexpr Duration kTimeToAnswer = std::chrono::seconds(1);

}  // namespace

void Rendezvous::note_problem(const to_launch::Ready& ready) {
  const Problem& problem = *ready.problem;
  if (!current_.problem || ready.was_master) current_.problem = problem;
  for (const int rank : problem.culprits) {
    if (rank < 0 || std::cmp_greater_equal(rank, current_.members.size())) continue;
    const Id culprit = current_.members[static_cast<std::size_t>(rank)];
    current_.suspected.insert(culprit);
    if (ready.was_master) current_.accused.insert(culprit);
  }
  if (ready.was_master && !current_.accused.empty())
    current_.accusation = first_clause(problem.message);
  abandon(problem.message);
}

void Rendezvous::check_deadlines(Id id) {
  const Seat& seat = seats_.at(id);
  if (seat.stage == Stage::kStarting) {
    if (!start_timeout_ || now_ - seat.since <= *start_timeout_) return;
    return give_up(id, fmt::format("{} did not open the run within {} (timeouts.start)", name(id),
                                   format_duration(*start_timeout_)));
  }
  if (now_ - seat.heard_at > rank_timeout_) {
    return give_up(id, fmt::format("{} froze or was cut off: it has been silent for {}", name(id),
                                   format_duration(rank_timeout_)));
  }
  const std::optional<Instant> called =
      current_.abandoned ? current_.abandoned : current_.first_ready;
  if (seat.stage != Stage::kActive || !called) return;
  const Duration limit = rank_timeout_ + seat.pulse.declared;
  const Duration waited = now_ - std::max(*called, seat.since);
  // One whose hang ended the generation has had its time.
  const bool hung = current_.suspected.contains(id) && !seat.catching_up && waited > kTimeToAnswer;
  if (now_ - seat.changed_at <= limit || (waited <= limit && !hung)) return;
  const std::string why = fmt::format("{} is alive, but has not advanced for {}", name(id),
                                      format_duration(now_ - seat.changed_at));
  current_.abandoned ? give_up(id, why) : abandon(why);
}

// Ranks that take their links down look dead to the master. So its word counts only once all others
// have answered, and only if no loss explains what it saw.
void Rendezvous::judge_accusation() {
  if (current_.accused.empty() || current_.lost_some) return;
  std::vector<Id> accused;
  std::vector<Id> others;
  for (const Id id : remaining()) (current_.accused.contains(id) ? accused : others).push_back(id);
  // One that still pulses is about to answer, or to be reported dead.
  const auto may_answer = [&](Id id) {
    const Seat& seat = seats_.at(id);
    return seat.stage != Stage::kReady && now_ - *current_.abandoned < kTimeToAnswer &&
           now_ - seat.heard_at < rank_timeout_ / 2;
  };
  if (!all_ready(others) || std::ranges::any_of(accused, may_answer)) return;
  // A master that is cut off accuses all the rest.
  const bool most = worth(accused) > worth(others);
  if (most && !all_ready(accused)) return;
  const auto heard_verdict = [&](Id id) {
    const std::optional<Problem>& problem = seats_.at(id).ready.problem;
    return problem && problem->culprits == current_.problem->culprits;
  };
  const bool turned =
      most && (!worth(others).first || std::ranges::none_of(accused, heard_verdict));
  for (const Id id : turned ? others : accused) {
    if (over()) return;
    give_up(id, turned ? name(id) + " lost touch with the rest of the job" : current_.accusation);
  }
  current_.accused.clear();
}

// A rank that is cut off from the master can report that first, and the master then names nobody.
void Rendezvous::judge_split() {
  const std::vector<Id> members = remaining();
  if (current_.suspected.empty() || current_.lost_some || !all_ready(members)) return;
  const auto complains = [&](Id id) {
    const std::optional<Problem>& problem = seats_.at(id).ready.problem;
    return problem && !problem->culprits.empty();
  };
  std::set<std::string> hosts;
  for (const Id id : members) {
    if (complains(id)) hosts.insert(seats_.at(id).host);
  }
  hosts.erase(seats_.at(members.front()).host);
  std::vector<Id> apart;
  std::vector<Id> rest;
  for (const Id id : members) (hosts.contains(seats_.at(id).host) ? apart : rest).push_back(id);
  for (const Id id : worth(apart) > worth(rest) ? rest : apart) {
    if (!over()) give_up(id, name(id) + " lost touch with the rest of the job");
  }
}

// Of two sides of a job, the one that is worth more goes on.
std::pair<bool, std::size_t> Rendezvous::worth(const std::vector<Id>& side) const {
  const auto holds = [&](Id id) { return seats_.at(id).joined || seats_.at(id).ready.position; };
  return {std::ranges::any_of(side, holds), side.size()};
}

}  // namespace stepwell
