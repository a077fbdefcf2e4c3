#include "coordinator/rendezvous.h"

#include <algorithm>

#include "base/error.h"
#include "base/overloaded.h"
#include "base/words.h"

namespace stepwell {
namespace {

using to_member::Dismissal;

// For a member that only waited for the culprit to hear that its generation is over.
constexpr Duration kTimeToAnswer = std::chrono::seconds(1);

// What happened, without the advice that follows it.
std::string first_clause(const std::string& message) {
  return message.substr(0, std::min(message.find("; "), message.find(". ")));
}

}  // namespace

Rendezvous::Rendezvous(Options options)
    : options_(std::move(options)), most_ranks_(std::min(options_.ranks, kMaxElasticRanks)) {
  STEPWELL_CHECK(options_.min_ranks >= 1 && options_.min_ranks <= options_.ranks);
}

void Rendezvous::add(Id id, std::string host, Instant now) {
  STEPWELL_CHECK(!over() && !seats_.contains(id));
  Seat seat{.host = std::move(host), .since = now};
  if (generation_ == 0) seat.rank = static_cast<int>(seats_.size());
  seats_.emplace(id, std::move(seat));
}

Rendezvous::Orders Rendezvous::receive(Id id, const ToLaunch& message, Instant now) {
  now_ = now;
  const auto found = seats_.find(id);
  if (found == seats_.end()) return {};
  Seat& seat = found->second;
  seat.heard_at = now;
  std::visit(Overloaded{[&](const to_launch::Pulse& pulse) {
                          if (pulse.changes != seat.pulse.changes) seat.changed_at = now;
                          seat.pulse = pulse;
                        },
                        [&](const to_launch::Ready& ready) { on_ready(id, ready); },
                        [&](const to_launch::Started& started) {
                          if (started.generation == generation_) on_started(id);
                        },
                        [&](const to_launch::Notice&) { on_notice(id); },
                        [&](const to_launch::Finished& finished) { on_finished(id, finished); },
                        [&](const to_launch::Failed& failed) { on_failed(id, failed.problem); }},
             message);
  return std::holds_alternative<to_launch::Pulse>(message) ? Orders() : advance();
}

Rendezvous::Orders Rendezvous::lose(Id id, const std::string& what, Instant now, int status) {
  now_ = now;
  if (!seats_.contains(id)) return {};
  if (over()) {
    seats_.at(id).stage = Stage::kDone;
  } else {
    give_up(id, name(id) + " " + what, status);
  }
  return advance();
}

Rendezvous::Orders Rendezvous::stop(Instant now) {
  now_ = now;
  if (!over()) ask_to_stop();
  return advance();
}

Rendezvous::Orders Rendezvous::tick(Instant now) {
  now_ = now;
  for (const Stage stage : {Stage::kStarting, Stage::kWaiting, Stage::kReady, Stage::kActive}) {
    for (const Id id : at(stage)) {
      if (!fallen_) check_deadlines(id);
    }
  }
  return advance();
}

bool Rendezvous::in_generation(Id id) const {
  const auto found = seats_.find(id);
  return found != seats_.end() && found->second.rank;
}

std::string Rendezvous::name(Id id) const {
  const Seat& seat = seats_.at(id);
  return seat.rank ? fmt::format("rank {} ({})", *seat.rank, seat.host)
                   : "a replacement on " + seat.host;
}

void Rendezvous::on_ready(Id id, const to_launch::Ready& ready) {
  Seat& seat = seats_.at(id);
  if (seat.stage == Stage::kDone && finished_ && !fallen_ && ready.generation == 0) {
    return fall(exit_status(ErrorCode::kInvalid),
                "the program opened a second run, and an elastic job has only one, since a "
                "replacement starts the program from its top; launch each run by itself");
  }
  if (ready.generation != seat.generation || seat.stage == Stage::kDone) return;
  if (over()) return dismiss_after_end(id);
  if (seat.catching_up && ready.position <= seat.ready.position) {
    return give_up(id, name(id) + " could not catch up with the others");
  }
  seat.catching_up = false;
  seat.ready = ready;
  seat.since = now_;
  if (generation_ == 0) {
    rank_timeout_ = ready.rank_timeout;
    start_timeout_ = ready.start_timeout;
    if (ready.lanes > 0) lanes_ = std::min(lanes_, ready.lanes);
    most_ranks_ = std::min(most_ranks_, lanes_);
  }
  if (seat.stage == Stage::kStarting || seat.stage == Stage::kWaiting) {
    seat.stage = Stage::kWaiting;
    if (generation_ > 0 && staying(remaining()) + staying(at(Stage::kWaiting)) > most_ranks_) {
      orders_.emplace_back(Say{LogLevel::kInfo, "a standby is ready on " + seat.host});
    }
    return;
  }
  seat.stage = Stage::kReady;
  if (!current_.first_ready) current_.first_ready = now_;
  if (ready.problem) note_problem(ready);
}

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

void Rendezvous::on_started(Id id) {
  Seat& seat = seats_.at(id);
  if (seat.stage != Stage::kActive) return;
  if (!std::exchange(seat.joined, true)) orders_.emplace_back(Joined{id});
  has_trained_ = current_.started = true;
  owners_.erase(owners_.begin(), owners_.end() - 1);
}

void Rendezvous::on_notice(Id id) {
  Seat& seat = seats_.at(id);
  if (over() || seat.notice) return;
  seat.notice = now_;
  if (!seat.rank) remove(id, Remove::Cause::kNotNeeded);
}

void Rendezvous::on_finished(Id id, const to_launch::Finished& finished) {
  if (!in_generation(id)) return;
  seats_.at(id).stage = Stage::kDone;
  if (over()) return;
  finished_ = finished;
  for (const Stage stage : {Stage::kStarting, Stage::kWaiting, Stage::kReady}) {
    for (const Id other : at(stage)) dismiss_after_end(other);
  }
}

void Rendezvous::on_failed(Id id, const Problem& problem) {
  if (fallen_) return;
  // A replacement holds nothing that the job needs.
  if (!in_generation(id)) return give_up(id, name(id) + " failed: " + problem.message);
  // The master tells the members that still train, and logs the failure.
  seats_.at(id).stage = Stage::kDone;
  fallen_ = problem.message;
  Fall failure{exit_status(problem.code), problem.message};
  for (const Id member : remaining()) {
    const Seat& seat = seats_.at(member);
    if (std::ranges::count(problem.culprits, seat.rank) > 0) failure.hosts.push_back(seat.host);
  }
  orders_.emplace_back(std::move(failure));
  for (const Stage stage : {Stage::kStarting, Stage::kWaiting, Stage::kReady}) {
    for (const Id other : at(stage)) dismiss_after_end(other);
  }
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

void Rendezvous::give_up(Id id, const std::string& why, int status) {
  const Seat seat = seats_.at(id);
  orders_.emplace_back(Send{id, Dismissal{Dismissal::Kind::kFailed, why}});
  const bool early = !seat.joined && seat.stage != Stage::kWaiting;
  const bool faulty = current_.accused.contains(id) && seat.stage == Stage::kReady;
  remove(id, early    ? Remove::Cause::kNeverJoined
             : faulty ? Remove::Cause::kFaulty
                      : Remove::Cause::kLost);
  if (seat.rank && std::ranges::count(lost_hosts_, seat.host) == 0)
    lost_hosts_.push_back(seat.host);
  if (seat.rank && !has_trained_ && !over()) return fall(status, why);
  // The master names several ranks in one sentence.
  if (seat.rank && std::ranges::count(changes_, why) > 0) return;
  orders_.emplace_back(Say{LogLevel::kWarning, why});
  if (!seat.rank) return;
  changes_.push_back(why);
  current_.lost_some = true;
  abandon(why);
}

void Rendezvous::remove(Id id, Remove::Cause cause) {
  seats_.erase(id);
  orders_.emplace_back(Remove{id, cause});
}

void Rendezvous::abandon(const std::string& why) {
  if (current_.abandoned || over()) return;
  current_.abandoned = now_;
  for (const Id id : at(Stage::kActive)) {
    orders_.emplace_back(Send{id, to_member::Abandon{generation_, why}});
  }
}

void Rendezvous::ask_to_stop() {
  if (std::exchange(stopping_, true) || generation_ == 0) return;
  for (const Id id : remaining()) orders_.emplace_back(Send{id, to_member::Stop{}});
}

void Rendezvous::fall(int status, const std::string& why) {
  STEPWELL_CHECK(!fallen_);
  fallen_ = why;
  orders_.emplace_back(Fall{status, why, lost_hosts_});
  for (const Id id : at(Stage::kDone)) {
    orders_.emplace_back(Send{id, Dismissal{Dismissal::Kind::kFailed, why}});
  }
  for (const Stage stage : {Stage::kStarting, Stage::kWaiting, Stage::kReady, Stage::kActive}) {
    for (const Id id : at(stage)) dismiss_after_end(id);
  }
}

// A member without the state must not go on to what its program does with a trained model.
void Rendezvous::dismiss_after_end(Id id) {
  Seat& seat = seats_.at(id);
  if (!seat.rank || (!fallen_ && !seat.joined && !seat.ready.position)) {
    return remove(id, Remove::Cause::kNotNeeded);
  }
  seat.stage = Stage::kDone;
  Dismissal dismissal{Dismissal::Kind::kFailed, fallen_.value_or("")};
  if (!fallen_) {
    dismissal.kind = finished_->stopped ? Dismissal::Kind::kStopped : Dismissal::Kind::kCompleted;
  }
  orders_.emplace_back(Send{id, std::move(dismissal)});
}

Rendezvous::Orders Rendezvous::advance() {
  if (!over() && generation_ == 0) {
    if (!seats_.empty() && at(Stage::kStarting).empty()) form_first();
  } else if (!over()) {
    current_.accusation.empty() ? judge_split() : judge_accusation();
    if (!over() && all_ready(remaining()) && level_positions()) form_next();
    if (!over()) plan_ahead();
  }
  return std::exchange(orders_, {});
}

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

std::vector<Rendezvous::Id> Rendezvous::remaining() const {
  std::vector<Id> ids = current_.members;
  std::erase_if(ids, [&](Id id) { return !in_generation(id); });
  return ids;
}

std::vector<Rendezvous::Id> Rendezvous::at(Stage stage) const {
  std::vector<Id> ids;
  for (const auto& [id, seat] : seats_) {
    if (seat.stage == stage) ids.push_back(id);
  }
  return ids;
}

bool Rendezvous::all_ready(const std::vector<Id>& ids) const {
  return std::ranges::all_of(ids, [&](Id id) { return seats_.at(id).stage == Stage::kReady; });
}

int Rendezvous::staying(const std::vector<Id>& ids) const {
  return static_cast<int>(std::ranges::count_if(ids, [&](Id id) { return !seats_.at(id).notice; }));
}

// Whether enough ranks remain without those on notice. A last holder shares a generation with its
// successor, which takes two lanes.
bool Rendezvous::can_leave(int staying, int newcomers) const {
  return staying + newcomers >= options_.min_ranks && (staying > 0 || lanes_ > 1);
}

}  // namespace stepwell
