// When a rendezvous forms the next generation, and of whom.
#include <algorithm>

#include "base/error.h"
#include "base/words.h"
#include "coordinator/rendezvous.h"

namespace stepwell {

using to_member::Dismissal;

void Rendezvous::form_first() {
  std::vector<Id> members = at(Stage::kWaiting);
  if (most_ranks_ < options_.min_ranks) {
    return fall(exit_status(ErrorCode::kInvalid),
                fmt::format("the run has {}, too few for {} (--min-ranks)",
                            count_of(lanes_, "lane"), count_of(options_.min_ranks, "rank")));
  }
  if (std::cmp_greater(members.size(), most_ranks_)) {
    orders_.emplace_back(Say{
        LogLevel::kWarning,
        fmt::format("the run has {}, so only that many of the {} ranks train; the rest stand by",
                    count_of(lanes_, "lane"), members.size())});
    members.resize(static_cast<std::size_t>(most_ranks_));
  }
  send_plans(members, {});
}

// True if all who have the state stand at one position.
bool Rendezvous::level_positions() {
  std::optional<Position> furthest;
  for (const Id id : remaining()) furthest = std::max(furthest, seats_.at(id).ready.position);
  bool level = true;
  for (const Id id : remaining()) {
    Seat& seat = seats_.at(id);
    if (!seat.ready.position || seat.ready.position == furthest) continue;
    level = false;
    seat.stage = Stage::kActive;
    seat.since = now_;
    seat.catching_up = true;
    orders_.emplace_back(Send{id, to_member::CatchUp{}});
  }
  return level;
}

void Rendezvous::form_next() {
  if (!has_trained_) {
    return fall(1, current_.problem ? current_.problem->message : "the ranks did not start");
  }
  const bool unexplained = current_.problem && !current_.lost_some;
  std::vector<Id> members;
  to_member::Plan plan{.at_step_end = true};
  for (const Id id : remaining()) {
    Seat& seat = seats_.at(id);
    if (seat.ready.position) {
      members.push_back(id);
      plan.position = *seat.ready.position;
      plan.at_step_end = plan.at_step_end && seat.ready.at_step_end;
      plan.stopping = plan.stopping || seat.ready.stopping;
      plan.save_owed = plan.save_owed || seat.ready.save_owed;
    } else if (unexplained) {
      // One that the others cannot reach must not take the job down.
      give_up(id, name(id) + " could not join: " + first_clause(current_.problem->message));
    } else if (seat.notice) {
      remove(id, Remove::Cause::kNotNeeded);
    } else {
      seat.stage = Stage::kWaiting;
      seat.rank.reset();
    }
  }
  const std::string cause = join(changes_, "; ");
  if (members.empty()) return fall(1, cause + ", and no rank that has the state is left");
  const bool stops = stopping_ || plan.stopping;
  // Those that wait join at the end of the step under way.
  const std::size_t left = members.size() + at(Stage::kWaiting).size();
  if (!stops && std::cmp_less(left, options_.min_ranks)) {
    return fall(1, fmt::format("{}, which leaves {}, and --min-ranks is {}", cause,
                               count_of(left, "rank"), options_.min_ranks));
  }
  if (current_.problem && !current_.lost_some && !may_retry(plan.position)) return;
  if (plan.at_step_end && !stops) exchange_members(members);
  plan.holders = static_cast<int>(std::ranges::count_if(
      members, [&](Id id) { return seats_.at(id).ready.position.has_value(); }));
  STEPWELL_CHECK(plan.holders > 0);
  send_plans(members, std::move(plan));
}

bool Rendezvous::may_retry(const Position& position) {
  if (std::exchange(retried_at_, position) != position) retries_ = 0;
  const std::string& message = current_.problem->message;
  if (++retries_ <= kMaxRetries) {
    changes_.push_back(first_clause(message));
    return true;
  }
  fall(1, fmt::format("the ranks regrouped {} times at step {} and got no further: {}", kMaxRetries,
                      position.step, message));
  return false;
}

// Lets holders on notice go, and takes in those that wait.
void Rendezvous::exchange_members(std::vector<Id>& members) {
  const std::vector<Id> waiting = at(Stage::kWaiting);
  const int stay = staying(members);
  if (can_leave(stay, static_cast<int>(waiting.size()))) {
    std::vector<Id> kept;
    for (const Id id : members) {
      // One must stay to give the state.
      if (!seats_.at(id).notice || (stay == 0 && kept.empty())) {
        kept.push_back(id);
        continue;
      }
      changes_.push_back(name(id) + " left on notice");
      orders_.emplace_back(Send{id, Dismissal{Dismissal::Kind::kLeft, changes_.back()}});
      remove(id, Remove::Cause::kLeft);
    }
    members = std::move(kept);
  }
  const int count = std::min({static_cast<int>(waiting.size()), most_ranks_ - stay,
                              lanes_ - static_cast<int>(members.size())});
  members.insert(members.end(), waiting.begin(), waiting.begin() + count);
  if (count > 0) changes_.push_back(count_of(count, "rank") + " joined");
}

void Rendezvous::send_plans(const std::vector<Id>& members, to_member::Plan plan) {
  STEPWELL_CHECK(!members.empty() && std::cmp_less_equal(members.size(), lanes_));
  plan.generation = ++generation_;
  plan.succeeds = owners_;
  plan.owner = owners_.emplace_back(options_.new_owner_token());
  // A generation that never started has told nobody of its losses.
  if (!current_.started && !current_.loss.empty()) changes_.insert(changes_.begin(), current_.loss);
  const bool tells_of_loss = current_.lost_some || (!current_.started && !current_.loss.empty());
  plan.change = join(std::exchange(changes_, {}), "; ");
  if (plan.change.empty() && generation_ > 1) plan.change = "a rank that was to join has gone";
  plan.lost_hosts = std::exchange(lost_hosts_, {});
  current_ = {.members = members, .stops = plan.stopping};
  if (tells_of_loss) current_.loss = plan.change;
  for (auto& [id, seat] : seats_) seat.rank.reset();
  for (const Id id : members) plan.addresses.push_back(seats_.at(id).ready.address);
  for (const Id id : members) {
    Seat& seat = seats_.at(id);
    STEPWELL_CHECK(seat.stage == Stage::kReady || seat.stage == Stage::kWaiting);
    STEPWELL_CHECK((plan.rank < plan.holders) == seat.ready.position.has_value());
    seat.stage = Stage::kActive;
    seat.since = seat.changed_at = now_;
    seat.rank = plan.rank;
    seat.generation = generation_;
    orders_.emplace_back(Send{id, plan});
    if (stopping_) orders_.emplace_back(Send{id, to_member::Stop{}});
    ++plan.rank;
  }
}

// Asks a generation that trains to make room for a change of members, or to stop.
void Rendezvous::plan_ahead() {
  if (!current_.started || current_.abandoned || current_.regroup_wanted) return;
  if (stopping_ || current_.stops) return;
  const std::vector<Id> members = remaining();
  const std::vector<Id> waiting = at(Stage::kWaiting);
  const int starting = staying(at(Stage::kStarting));
  const int stay = staying(members);
  std::optional<Instant> notice;
  for (const Id id : members) {
    const std::optional<Instant>& given = seats_.at(id).notice;
    if (given) notice = std::min(notice.value_or(*given), *given);
  }
  if (notice && now_ - *notice < kGatherTime) return;
  if (notice && !can_leave(stay, staying(waiting))) {
    if (now_ - *notice < kSuccessorPatience && can_leave(stay, staying(waiting) + starting)) return;
    orders_.emplace_back(
        Say{LogLevel::kInfo,
            fmt::format("{} of {} got notice, and --min-ranks is {}, so the job saves and stops",
                        static_cast<int>(members.size()) - stay, count_of(members.size(), "rank"),
                        options_.min_ranks)});
    return ask_to_stop();
  }
  if (!notice) {
    const auto gathered = [&](Id id) {
      return starting == 0 || now_ - seats_.at(id).since >= kGatherTime;
    };
    // Below --min-ranks only if the members that were to join have gone.
    if (stay + staying(waiting) < options_.min_ranks) {
      return abandon(changes_.emplace_back("a rank that was to join has gone"));
    }
    if (stay >= most_ranks_ || std::ranges::none_of(waiting, gathered)) return;
  }
  current_.regroup_wanted = true;
  for (const Id id : members) orders_.emplace_back(Send{id, to_member::RegroupWanted{generation_}});
}

// Whether enough ranks remain without those on notice. A last holder shares a generation with its
// successor, which takes two lanes.
bool Rendezvous::can_leave(int staying, int newcomers) const {
  return staying + newcomers >= options_.min_ranks && (staying > 0 || lanes_ > 1);
}

}  // namespace stepwell
