#include "coordinator/stall_watch.h"

#include <fmt/core.h>

#include <ranges>

#include "base/text.h"

namespace stepwell {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kStepsRemembered = 9;
constexpr Duration kFirstLook = 2s;
constexpr Duration kLongestBetweenLooks = 30min;
constexpr std::size_t kStacksInLog = 4;
constexpr std::size_t kStackLinesInLog = 24;

}  // namespace

StallWatch::StallWatch(const Timeouts& timeouts, const Membership& members, Actions& out,
                       Instant now)
    : timeouts_(timeouts),
      members_(members),
      out_(out),
      answer_time_(3s + PulseTimes(timeouts.rank, members.roster().size()).interval),
      batches_(members.roster().hosts.size()),
      stepped_at_(now),
      quiet_since_(now) {}

void StallWatch::begin_training(Instant now) {
  training_ = true;
  step_ = members_.progress(0).step;
  restart(now);
}

void StallWatch::observe(int rank, const to_master::Beat& beat, Instant now) {
  const Pace& pace = beat.pace;
  const bool batch_ended =
      pace.batches > std::exchange(batches_[static_cast<std::size_t>(rank)], pace.batches);
  if (!training_ || final_stall_ || (beat.progress.step <= step_ && !batch_ended)) return;
  step_ = std::max(step_, beat.progress.step);
  recent_steps_.push_back(
      std::min<Duration>(batch_ended ? pace.recent_batch : pace.recent_step, 24h * 365));
  if (recent_steps_.size() > kStepsRemembered) recent_steps_.pop_front();
  if (stalled_) {
    out_.emplace_back(
        action::Log{LogLevel::kInfo,
                    fmt::format("steps go on, after {}", format_duration(now - quiet_since_))});
  }
  restart(now);
}

void StallWatch::restart(Instant now) {
  stepped_at_ = quiet_since_ = now;
  stalled_ = stacks_logged_ = false;
  // Early, and without a word: a framework's timeout may be shorter than ours.
  next_look_ = now + std::max(kFirstLook, 2 * usual_step());
  if (look_) look_->outdated = true;
  stacks_asked_at_.reset();
  framework_deadline_.reset();
  diagnosis_ = {};
}

Duration StallWatch::usual_step() const {
  std::vector<Duration> steps(recent_steps_.begin(), recent_steps_.end());
  std::ranges::sort(steps);
  return steps.empty() ? Duration::zero() : steps[steps.size() / 2];
}

// Declared work has its own limit, and so has a save that all ranks have begun.
bool StallWatch::excused() const {
  std::uint64_t begun_by_all = std::numeric_limits<std::uint64_t>::max();
  std::optional<std::uint64_t> awaited;
  for (int rank = 0; rank < members_.roster().size(); ++rank) {
    const Progress& progress = members_.progress(rank);
    if (progress.activity == Progress::Activity::kDeclared) return true;
    if (progress.activity == Progress::Activity::kWaiting) awaited = progress.meetings;
    begun_by_all = std::min(begun_by_all, progress.meetings);
  }
  return awaited == begun_by_all;
}

bool StallWatch::past_step_timeout(Instant now) const {
  return training_ && timeouts_.step > 0s && now - quiet_since_ >= timeouts_.step;
}

bool StallWatch::past_framework_deadline(Instant now) const {
  return framework_deadline_ && now >= *framework_deadline_;
}

void StallWatch::tick(Instant now) {
  if (final_stall_ || verdict_) return;
  if (excused()) {
    quiet_since_ = now;
    stalled_ = false;
  }
  if (training_ && !stalled_ && now - quiet_since_ >= std::max(timeouts_.rank, 10 * usual_step())) {
    stalled_ = true;
    stacks_logged_ = false;
    next_look_ = now;
  }
  if (look_ && now - look_->began >= answer_time_) conclude(now);
  if (verdict_) return;
  if (auto problem = members_.check_progress(now, diagnosis_.waiting)) {
    // The overdue ranks may all be waiting for another.
    if (problem->culprits.empty()) problem->culprits = diagnosis_.culprits;
    fail(std::move(*problem), now);
  } else if (!look_) {
    look_if_due(now);
  }
}

void StallWatch::look_if_due(Instant now) {
  // The deadlines of stepwell's own waits are kept to the tick, so the ranks are asked beforehand.
  const Duration lead = std::min(answer_time_, timeouts_.rank / 2);
  const bool foreseen = (!stacks_asked_at_ || now - *stacks_asked_at_ > 2 * lead) &&
                        members_.check_progress(now, {}, lead);
  const bool urgent =
      asked_by_user_ || foreseen || past_step_timeout(now) || past_framework_deadline(now);
  if (!urgent && now < next_look_) return;
  // A wait that no counter shows can time out unannounced, and then it is too late for stacks.
  const bool may_end_unseen = !diagnosis_.waiting.empty() && !framework_deadline_;
  // Each diagnosis replaces the last, so one with stacks is not followed by one without.
  const bool stacks = urgent || stalled_ || may_end_unseen || stacks_asked_at_.has_value();
  const to_rank::Inspect question{++looks_, stacks};
  if (question.stacks) stacks_asked_at_ = now;
  look_ =
      Look{question, now, Survey(members_.roster().size()), std::exchange(asked_by_user_, false)};
  out_.emplace_back(action::Broadcast{question});
}

void StallWatch::receive(int rank, to_master::Inspection answer, Instant now) {
  if (!look_ || answer.number != look_->question.number) return;
  for (const auto& counter : answer.counters) {
    const Duration timeout = std::clamp<Duration>(counter.timeout, 1s, 24h * 365);
    look_->least_timeout = std::min(look_->least_timeout, timeout);
    if (!counter.pending || answer.waits_in.empty()) continue;
    // Ahead by the time that it takes to ask once more and to tell the ranks.
    const Instant deadline =
        now + timeout - std::min(counter.age, timeout) - std::min(answer_time_, timeout / 4);
    look_->framework_deadline = std::min(look_->framework_deadline.value_or(deadline), deadline);
  }
  const Progress& progress = members_.progress(rank);
  using enum Progress::Activity;
  if (progress.activity == kMeeting || progress.activity == kWaiting)
    answer.waits_in = progress.what;
  look_->survey.add(rank, std::move(answer), progress.step);
  if (look_->survey.complete()) conclude(now);
}

void StallWatch::conclude(Instant now) {
  const Look look = *std::exchange(look_, std::nullopt);
  Diagnosis diagnosis = look.survey.diagnose(members_.roster());
  if (look.for_user) out_.emplace_back(action::Inspected{diagnosis});
  if (look.outdated || final_stall_ || verdict_) return;
  diagnosis_ = std::move(diagnosis);
  framework_deadline_ = look.framework_deadline;
  const bool was_due = next_look_ <= now;
  if (!look.question.stacks && stalled_) return;
  if (training_ && was_due) {
    next_look_ = now + std::min({now - stepped_at_, look.least_timeout / 2, kLongestBetweenLooks});
  }
  if (!look.question.stacks) return;

  if (past_step_timeout(now)) {
    fail({ErrorCode::kRankFailed, standstill(now) + ", which is past timeouts.step",
          diagnosis_.culprits},
         now);
  } else if (past_framework_deadline(now)) {
    fail({ErrorCode::kRankFailed,
          standstill(now) + ", and the process group's own timeout is about to end the job",
          diagnosis_.culprits},
         now);
  } else if (stalled_ && was_due) {
    tell(now);
  }
}

std::string StallWatch::standstill(Instant now) const {
  return fmt::format("no step has ended for {}, since step {}", format_duration(now - stepped_at_),
                     step_);
}

void StallWatch::tell(Instant now) {
  const bool first = !stacks_logged_;
  out_.emplace_back(action::Log{
      LogLevel::kWarning, fmt::format("stalled: {}: {}", standstill(now), diagnosis_.summary)});
  if (!first) return;
  log_stacks();
  out_.emplace_back(action::Log{
      LogLevel::kInfo,
      timeouts_.step > 0s
          ? fmt::format("the job ends once that has lasted {} (timeouts.step)",
                        format_duration(timeouts_.step))
          : "the job goes on; to end one that stalls, set timeouts.step, and if this is long work "
            "such as validation, declare it"});
  if (stop_wanted_) tell_whom_the_stop_awaits();
}

void StallWatch::stop_requested() {
  stop_wanted_ = true;
  if (stalled_ && stacks_logged_) tell_whom_the_stop_awaits();
}

void StallWatch::tell_whom_the_stop_awaits() {
  const std::vector<int>& culprits = diagnosis_.culprits;
  out_.emplace_back(action::Log{
      LogLevel::kWarning,
      fmt::format("the job is stalled, and can save only between steps, so the stop waits for {} "
                  "until {}the job is killed, as by `launch --stop-timeout`: {}",
                  culprits.empty() ? "the step to end" : members_.roster().name(culprits),
                  timeouts_.step > 0s ? "timeouts.step or " : "", diagnosis_.summary)});
}

void StallWatch::log_stacks() {
  if (std::exchange(stacks_logged_, true)) return;
  const auto log = [&](std::string text) {
    out_.emplace_back(action::Log{LogLevel::kInfo, std::move(text)});
  };
  for (const auto& [ranks, lines] : diagnosis_.stacks | std::views::take(kStacksInLog)) {
    log(fmt::format("the stack of {}, innermost first:", members_.roster().name(ranks)));
    for (const std::string& line : lines | std::views::take(kStackLinesInLog)) log("    " + line);
    if (lines.size() > kStackLinesInLog) log("    ...");
  }
}

void StallWatch::fail(Problem problem, Instant now) {
  log_stacks();
  if (!diagnosis_.summary.empty()) problem.message += ". At that time, " + diagnosis_.summary;
  verdict_ = std::move(problem);
  if (training_)
    final_stall_ = Stall{step_, now - (stalled_ ? quiet_since_ : stepped_at_), diagnosis_};
}

void StallWatch::pass_blame_on(Problem& problem, int rank, Instant now) {
  const std::string text = to_lower(problem.message);
  const bool timed_out = text.find("timed out") != text.npos || text.find("timeout") != text.npos;
  if (!timed_out || problem.culprits != std::vector{rank} || !diagnosis_.waiting.contains(rank)) {
    return;
  }
  // The code makes the ranks that hang leave at once.
  fail({ErrorCode::kRankFailed, problem.message + ". But it was only waiting", diagnosis_.culprits},
       now);
  problem = *verdict_;
}

std::optional<Stall> StallWatch::stall(Instant now) const {
  if (final_stall_ || !stalled_) return final_stall_;
  return Stall{step_, now - quiet_since_, stacks_logged_ ? diagnosis_ : Diagnosis{}};
}

}  // namespace stepwell
