#include "coordinator/rendezvous.h"

#include <algorithm>

#include "base/error.h"
#include "base/overloaded.h"

namespace stepwell {

using to_member::Dismissal;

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

std::string Rendezvous::first_clause(const std::string& message) {
  return message.substr(0, std::min(message.find("; "), message.find(". ")));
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

}  // namespace stepwell
