#include "coordinator/membership.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/text.h"

namespace stepwell {

using Activity = Progress::Activity;
using Loop = Progress::Loop;

namespace {

// Takes those that only wait out of `ranks`, unless that leaves none. Returns the ones to blame.
std::vector<int> spare_waiting(std::vector<int>& ranks, const std::set<int>& waiting) {
  std::vector<int> culprits = ranks;
  std::erase_if(culprits, [&](int rank) { return waiting.contains(rank); });
  if (!culprits.empty()) ranks = culprits;
  return culprits;
}

}  // namespace

Membership::Membership(int ranks, const Timeouts& timeouts, Instant now)
    : timeouts_(timeouts),
      patience_(PulseTimes(timeouts.rank, ranks).patience),
      began_(now),
      roster_{std::vector<std::string>(static_cast<std::size_t>(ranks))},
      members_(static_cast<std::size_t>(ranks)) {}

template <typename Test>
std::vector<int> Membership::ranks_where(Test test) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < roster_.size(); ++rank) {
    if (test(member(rank))) ranks.push_back(rank);
  }
  return ranks;
}

std::int64_t Membership::last_step(const std::vector<int>& ranks) const {
  return progress(ranks.front()).step;
}

bool Membership::healthy(int rank, Instant now) const {
  return member(rank).joined && now - member(rank).heard_at < patience_ / 2;
}

void Membership::joined(int rank, std::string host, Instant now) {
  STEPWELL_CHECK(!member(rank).joined);
  roster_.hosts[static_cast<std::size_t>(rank)] = std::move(host);
  members_[static_cast<std::size_t>(rank)] = {.joined = true, .heard_at = now, .changed_at = now};
}

void Membership::heard(int rank, Instant now) {
  members_[static_cast<std::size_t>(rank)].heard_at = now;
}

void Membership::progressed(int rank, Progress progress, Instant now) {
  Member& member = members_[static_cast<std::size_t>(rank)];
  if (progress.changes != member.progress.changes) member.changed_at = now;
  member.progress = std::move(progress);
}

void Membership::set_host_answers(int rank, bool answers) {
  members_[static_cast<std::size_t>(rank)].host_answers = answers;
}

Problem Membership::died(int rank, const std::string& reason) const {
  return {ErrorCode::kRankFailed,
          fmt::format("{} died; its last step was {} ({}). Look for a crash or an out-of-memory "
                      "kill on that host, then start the job again to resume",
                      roster_.name(rank), progress(rank).step, reason),
          {rank}};
}

std::optional<Problem> Membership::check_presence(Instant now) const {
  if (auto problem = check_absent(now)) return problem;
  return check_silent(now);
}

std::optional<Problem> Membership::check_progress(Instant now, const std::set<int>& waiting,
                                                  Duration lead) const {
  // A silent rank's progress is stale, and would put the blame in the wrong place.
  for (int rank = 0; rank < roster_.size(); ++rank) {
    if (member(rank).joined && !healthy(rank, now)) return std::nullopt;
  }
  if (auto problem = check_overdue(now + lead, waiting)) return problem;
  if (auto problem = check_left_loop(now + lead)) return problem;
  if (auto problem = check_behind(now + lead, waiting)) return problem;
  return check_jammed(now + lead);
}

std::optional<Problem> Membership::check_absent(Instant now) const {
  if (now - began_ < timeouts_.start) return std::nullopt;
  auto absent = ranks_where([](const Member& m) { return !m.joined; });
  if (absent.empty()) return std::nullopt;
  return Problem{
      ErrorCode::kRankFailed,
      fmt::format("{} did not connect to {} within {}. Check that every rank opens the "
                  "run, or raise timeouts.start if they are slow to load",
                  format_ranks(absent), roster_.name(0), format_duration(timeouts_.start)),
      std::move(absent)};
}

std::optional<Problem> Membership::check_silent(Instant now) const {
  const auto silent_for = [&](Duration time) {
    return ranks_where([&](const Member& m) { return m.joined && now - m.heard_at >= time; });
  };
  if (silent_for(patience_).empty()) return std::nullopt;
  // Ranks that fell silent together do not cross the limit in the same tick.
  std::vector<int> silent = silent_for(patience_ * 3 / 4);
  const std::string time = format_duration(patience_);

  if (member(silent.front()).host_answers) {
    return Problem{ErrorCode::kRankFailed,
                   fmt::format("{} froze; its last step was {}. Its host answers, but the process "
                               "has been silent for {}: it is stopped, swapping or hung in the "
                               "kernel. Start the job again to resume",
                               roster_.name(silent), last_step(silent), time),
                   silent};
  }
  std::vector<int> local;
  for (int rank = 0; rank < roster_.size(); ++rank) {
    if (roster_.host(rank) == roster_.host(0)) local.push_back(rank);
  }
  if (local.size() + silent.size() == members_.size() && roster_.hosts_of(silent).size() > 1) {
    return Problem{ErrorCode::kRankFailed,
                   fmt::format("{} was cut off; its last step was {}. No other host has answered "
                               "it for {}. Check its network, then start the job again to resume",
                               roster_.name(local), last_step(local), time),
                   local};
  }
  return Problem{ErrorCode::kRankFailed,
                 fmt::format("{} is down or cut off; its last step was {}. Its host has not "
                             "answered the master for {}. Check that host and its network, then "
                             "start the job again to resume",
                             roster_.name(silent), last_step(silent), time),
                 silent};
}

std::optional<Problem> Membership::check_overdue(Instant now, const std::set<int>& waiting) const {
  auto overdue = ranks_where([&](const Member& m) {
    return m.progress.activity == Activity::kDeclared && now - m.changed_at > m.progress.limit;
  });
  if (overdue.empty()) return std::nullopt;
  std::vector<int> culprits = spare_waiting(overdue, waiting);
  const Progress& first = progress(overdue.front());
  return Problem{
      ErrorCode::kRankFailed,
      fmt::format("{} did not finish {} within its limit of {}; its last step was {}. "
                  "Find what holds it up, or raise that limit",
                  roster_.name(overdue), first.what, format_duration(first.limit), first.step),
      std::move(culprits)};
}

std::optional<Problem> Membership::check_finished_early() const {
  const Progress* first = nullptr;
  for (const Member& m : members_) {
    const bool at_end =
        m.progress.loop == Loop::kFinished && m.progress.activity == Activity::kMeeting;
    if (at_end && (first == nullptr || m.progress.step < first->step)) first = &m.progress;
  }
  if (first == nullptr) return std::nullopt;
  const auto gone_on = ranks_where([&](const Member& m) {
    const Progress& at = m.progress;
    const bool saves_again = at.activity == Activity::kWaiting && at.meetings >= first->meetings;
    return at.loop != Loop::kFinished && (at.step > first->step || saves_again);
  });
  if (gone_on.empty()) return std::nullopt;
  auto early = ranks_where([&](const Member& m) {
    return m.progress.loop == Loop::kFinished && m.progress.step == first->step;
  });
  return Problem{ErrorCode::kMismatch,
                 fmt::format("{} has finished at step {}, but {} went on. Every rank must train "
                             "the same steps: look there for a break, a return, a caught exception "
                             "or a shorter loader",
                             roster_.name(early), first->step, format_ranks(gone_on)),
                 std::move(early)};
}

// The others may wait for such a rank in a collective of the framework's, which looks like work.
std::optional<Problem> Membership::check_left_loop(Instant now) const {
  const auto left = ranks_where([&](const Member& m) {
    return m.progress.loop != Loop::kInside && now - m.changed_at >= patience_;
  });
  if (left.empty()) return std::nullopt;
  const Progress& out = progress(left.front());
  const auto explains_the_wait = [&](const Member& m) {
    return m.progress.activity == Activity::kDeclared ||
           (m.progress.loop == Loop::kInside && m.progress.step < out.step);
  };
  if (std::ranges::any_of(members_, explains_the_wait)) return std::nullopt;
  const auto stuck = ranks_where([&](const Member& m) {
    return m.progress.loop == Loop::kInside && now - m.changed_at >= patience_ &&
           (m.progress.activity == Activity::kWorking || m.progress.step > out.step);
  });
  if (stuck.empty()) return std::nullopt;
  return Problem{
      ErrorCode::kRankFailed,
      fmt::format("{} {} at step {}, and {} is alive but never reached the end of the run in {}. "
                  "Look on {} for a break, a caught exception or a shorter loader, and else for a "
                  "hang on the others; if their work is meant to be long, declare it or raise "
                  "timeouts.rank",
                  roster_.name(left),
                  out.loop == Loop::kFinished ? "has finished" : "left its loop", out.step,
                  roster_.name(stuck), format_duration(patience_), format_ranks(left))};
}

std::optional<Problem> Membership::check_behind(Instant now, const std::set<int>& waiting) const {
  const Member* waiter = nullptr;
  for (const Member& m : members_) {
    const bool waits =
        m.progress.activity == Activity::kMeeting || m.progress.activity == Activity::kWaiting;
    if (waits && now - m.changed_at >= patience_ &&
        (waiter == nullptr || m.progress.meetings > waiter->progress.meetings)) {
      waiter = &m;
    }
  }
  if (waiter == nullptr) return std::nullopt;
  // One that still calls in, lane after lane, is slow and not stuck.
  auto behind = ranks_where([&](const Member& m) {
    return m.joined && m.progress.activity == Activity::kWorking &&
           m.progress.meetings < waiter->progress.meetings && now - m.changed_at >= patience_;
  });
  if (behind.empty()) return std::nullopt;
  std::vector<int> culprits = spare_waiting(behind, waiting);
  return Problem{ErrorCode::kRankFailed,
                 fmt::format("{} is alive but never reached {}, where the others have waited for "
                             "{}; its last step was {}. Look for a hang in its own code; if the "
                             "work is meant to be long, declare it or raise timeouts.rank",
                             roster_.name(behind), waiter->progress.what,
                             format_duration(now - waiter->changed_at), last_step(behind)),
                 std::move(culprits)};
}

std::optional<Problem> Membership::check_jammed(Instant now) const {
  std::uint64_t meeting = 0;
  for (const Member& m : members_) {
    const Activity activity = m.progress.activity;
    if (!m.joined || activity == Activity::kDeclared || activity == Activity::kWaiting ||
        now - m.changed_at < patience_) {
      return std::nullopt;
    }
    if (activity == Activity::kMeeting) meeting = std::max(meeting, m.progress.meetings);
  }
  if (meeting == 0) return std::nullopt;
  std::map<std::string, std::vector<int>> places;
  for (int rank = 0; rank < roster_.size(); ++rank) {
    const Progress& at = progress(rank);
    const bool met = at.activity == Activity::kMeeting;
    places[fmt::format("in {} at step {}", met ? at.what : "its own code", at.step)].push_back(
        rank);
  }
  std::vector<std::string> parts;
  parts.reserve(places.size());
  for (const auto& [place, ranks] : places) parts.push_back(format_ranks(ranks) + " " + place);
  return Problem{
      ErrorCode::kRankFailed,
      fmt::format("every rank is alive, but none has advanced for {}: {}. If they are in "
                  "one place, check the network that carries gradients, or raise timeouts.rank; "
                  "if not, they do not make the same calls",
                  format_duration(patience_), join(parts, "; "))};
}

}  // namespace stepwell
