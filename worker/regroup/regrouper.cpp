#include "worker/regroup/regrouper.h"

#include <dlfcn.h>

#include <thread>

#include "base/error.h"
#include "base/words.h"
#include "worker/control/collective.h"
#include "worker/regroup/hand_over.h"

namespace stepwell {
namespace {

using namespace std::chrono_literals;
using Activity = Progress::Activity;

// A planned regroup waits for a save in flight, so it is put off a little for one.
constexpr Duration kRegroupPatience = 5s;
constexpr Duration kRestartPatience = 60s;
constexpr int kMaxJoinsPutOff = 3;

constexpr std::uint8_t kWantsRegroup = 1;
constexpr std::uint8_t kHasNews = 2;
constexpr std::uint8_t kPutsJoinOff = 4;
constexpr std::uint8_t kPutsSaveOff = 8;

bool program_uses_mpi() {
  const auto initialized = reinterpret_cast<int (*)(int*)>(dlsym(RTLD_DEFAULT, "MPI_Initialized"));
  int yes = 0;
  return initialized != nullptr && initialized(&yes) == 0 && yes != 0;
}

Error out_of_step() {
  return {ErrorCode::kMismatch,
          "the other ranks have gone further than this one can; every rank must train the same "
          "steps, and leave its loop at the same one"};
}

}  // namespace

RunOptions with_elastic_settled(RunOptions options, const Group& group) {
  auto* const member = dynamic_cast<ElasticGroup*>(&group.communicator());
  if (!options.elastic) {
    if (member == nullptr) return options;
    throw invalid("`launch` started an elastic job, but this run is not elastic; set `elastic`");
  }
  if (options.gradients.count == 0) {
    throw invalid(
        "an elastic job must train by lanes, since sums of its own would not outlive a lost rank; "
        "use lanes, or `in_memory` in place of `elastic`");
  }
  if (options.gradients.reduce == Reduce::kFast) {
    throw invalid("an elastic job needs the exact sum, as the fast one is MPI's; set train.reduce");
  }
  if (member != nullptr) {
    if (program_uses_mpi()) throw ElasticGroup::refusal("MPI");
    member->take_for_run();
    return options;
  }
  if (const LaunchEvents launch(options); launch.under_launch()) {
    launch.elastic();
    std::this_thread::sleep_for(kRestartPatience);
    throw invalid(
        "`stepwell launch` has not started this job as an elastic one; use its version {}",
        version());
  }
  if (group.size() > 1) {
    throw invalid(
        "only `stepwell launch` can replace the ranks of an elastic job; start it with that, or "
        "turn `elastic` off");
  }
  Env::system(options.log).log.warn("`elastic` does nothing without `stepwell launch`");
  options.elastic = false;
  return options;
}

Regrouper::Regrouper(ElasticGroup& group, LastingState& lasting,
                     std::optional<Generation>& generation)
    : group_(group), lasting_(lasting), generation_(generation) {
  lasting.abandoned = [this] { return launch_->abandoned(); };
}

// Its threads and links use `launch_`.
Regrouper::~Regrouper() { generation_.reset(); }

// False if the generation has ended, before `work` or during it.
template <typename Work>
bool Regrouper::attempt(Work work) {
  if (!training_) return false;
  try {
    lasting_.mailbox.throw_if_failed();
    work();
    return true;
  } catch (...) {
    end_generation();
    return false;
  }
}

// Inside a catch block. Throws what no regroup mends.
void Regrouper::end_generation() {
  Mailbox& mailbox = lasting_.mailbox;
  Error error = current_error();
  if (!mailbox.failed() && !lasting_.regroups_after(error.code())) throw;
  training_ = false;
  if (generation_) error = generation_->fail(error, false);
  if (!lasting_.regroups_after(error.code())) throw JobError(error);
  problem_ = mailbox.with(&Rank::failure).value_or(Problem{error.code(), error.what()});
  if (const std::optional<std::int64_t> step = mailbox.with(&Rank::saving)) lose_save(*step);
  lasting_.stop_agreed = lasting_.stopping();
}

void Regrouper::lose_save(std::int64_t step) {
  member_.owe_save();
  lost_save_ = step;
}

std::optional<Problem> Regrouper::lost_save() {
  if (lost_save_ <= lasting_.mailbox.with(&Rank::published_step)) return std::nullopt;
  return Problem{ErrorCode::kFailed,
                 fmt::format("the save of step {} was lost with a rank", *lost_save_)};
}

Regrouper::Turn Regrouper::regroup(Point point) {
  const RunOptions& options = lasting_.options;
  // Afterwards, work that the program has declared goes on.
  const Doing waiting(lasting_.mailbox, Activity::kWaiting, "a regroup");
  // Or generations that are too short for their master to call one would never save by time.
  const Duration every = options.checkpoint.every_time;
  if (every > 0s && std::chrono::steady_clock::now() - lasting_.save_began >= every) {
    member_.owe_save();
  }
  while (!training_ && !outcome_) {
    to_launch::Ready ready = member_.ready(point == Point::kStepEnd);
    ready.stopping = lasting_.stop_agreed;
    ready.problem = problem_;
    ready.was_master = planned_ && group_.rank() == 0;
    ready.address = launch_->switchboard().address();
    ready.lanes = options.gradients.lanes;
    ready.rank_timeout = options.timeouts.rank;
    ready.start_timeout = options.timeouts.start;
    launch_->send(ready);

    const LaunchLink::Order order = launch_->await_order();
    if (std::holds_alternative<to_member::CatchUp>(order)) return Turn::kBehind;
    if (const auto* dismissal = std::get_if<to_member::Dismissal>(&order)) {
      leave(*dismissal);
    } else {
      training_ = true;
      lasting_.mailbox.with([](Rank& rank) { ++rank.progress.changes; });
      if (point != Point::kLanes && lanes() != nullptr && !spent_sum_) {
        spent_sum_ = lanes()->release_sum();
      }
      generation_.reset();
      lasting_.mailbox.reset();
      attempt([&] { enter(std::get<to_member::Plan>(order)); });
    }
  }
  return outcome_ ? Turn::kDismissed : Turn::kRegrouped;
}

void Regrouper::enter(const to_member::Plan& plan) {
  const Timeouts& timeouts = lasting_.options.timeouts;
  const int size = static_cast<int>(plan.addresses.size());
  member_.follow(plan);
  planned_ = true;
  problem_.reset();
  regroup_due_ = false;
  join_.reset();
  saves_put_off_at_.reset();
  may_save_now_ = plan.at_step_end && plan.holders == size;
  lasting_.stop_agreed = plan.stopping;
  lasting_.tensors.renumber(plan.rank);
  group_.move_to(plan.rank, size, false);

  const Poll until_abandoned = [this] {
    lasting_.mailbox.throw_if_interrupted();
    if (const auto why = launch_->abandoned()) throw JobError({why->code, why->message});
  };
  const Duration patience = std::max<Duration>(timeouts.rank, 10s);
  links_ = launch_->switchboard().open(
      {plan.generation, plan.rank, plan.addresses, patience, until_abandoned});
  // There is no master yet to keep the time.
  const Group ranks(open_links(links_, [&, began = std::chrono::steady_clock::now()] {
    until_abandoned();
    if (std::chrono::steady_clock::now() - began < patience) return;
    throw make_error(ErrorCode::kRankFailed, "rank {} has not heard from the others within {}",
                     plan.rank, format_duration(patience));
  }));
  group_.move_to(plan.rank, size, ranks.one_host());

  Succession succession{plan.owner, plan.succeeds, {}, plan.change, plan.lost_hosts};
  if (std::exchange(join_put_off_, false) && plan.lost_hosts.empty()) {
    succession.change = "a join was put off, as the program did more at this step";
  }
  if (plan.holders > 0) succession.step = plan.position.step;
  Generation& generation = generation_.emplace(ranks, lasting_);
  generation.start(succession, [&] {
    without_blame(generation.link(), "handing the state over", [&] {
      const Poll poll = poll_of(generation.link());
      spread_extras(*links_, lasting_.extras, lasting_, poll);
      hand_over_state(*links_, plan.holders, lasting_, poll);
    });
  });
  news_ = plan.holders == 0 ? lasting_.extras : CheckpointExtras{};
  if (plan.holders > 0 && plan.rank >= plan.holders) {
    if (!settle_join(0)) return;
  } else if (plan.holders > 0 && plan.holders < size) {
    join_ = succession.change;
  } else if (plan.holders > 0) {
    announce(succession.change);
  }
  member_.start(lasting_.step);
  launch_->send(to_launch::Started{plan.generation, lasting_.step});
}

void Regrouper::announce(const std::string& change) {
  if (group_.rank() != 0) return;
  generation_->link().env().log.info("going on from step {} with {}: {}", lasting_.step,
                                     count_of(group_.size(), "rank"), change);
}

// A newcomer begins at the top of its loop, so it would miss a save or a finish that the others
// have yet to come to at this step. It therefore waits here until they come to their lanes.
bool Regrouper::settle_join(std::uint8_t flags) {
  RankLink& link = generation_->link();
  {
    const Doing meeting(lasting_.mailbox, Activity::kMeeting, "the start of the step");
    without_blame(link, "the start of the step",
                  [&] { flags = links_->meet(flags, poll_of(link)); });
  }
  if ((flags & kPutsSaveOff) != 0) {
    saves_put_off_at_ = lasting_.step;
    lose_save(lasting_.step);
  }
  if ((flags & kPutsJoinOff) == 0) return true;
  generation_->disband();
  training_ = false;
  return false;
}

void Regrouper::admit_newcomers(std::uint8_t flags) {
  const std::optional<std::string> change = std::exchange(join_, std::nullopt);
  if (!change || !settle_join(flags)) return;
  joins_put_off_ = 0;
  announce(*change);
}

// Before any collective but the lanes. `launch` asks for the join again at a later step.
void Regrouper::put_join_off() {
  if (!std::exchange(join_, std::nullopt)) return;
  ++joins_put_off_;
  join_put_off_ = attempt([&] { settle_join(kPutsJoinOff); });
  (void)regroup(Point::kElsewhere);
}

void Regrouper::leave(const to_member::Dismissal& dismissal) {
  using Kind = to_member::Dismissal::Kind;
  if (dismissal.kind == Kind::kFailed) {
    failure_.emplace(ErrorCode::kRankFailed, dismissal.why, true);
    throw JobError(*failure_);
  }
  // The rest of its program would take an untrained model for the run's.
  if (!member_.has_state()) std::_Exit(kExitStopped);
  outcome_ = dismissal.kind == Kind::kCompleted ? Outcome::kCompleted : Outcome::kStopped;
  lasting_.stop_agreed = true;
  join_.reset();
  // What only rank 0 does at the end is for the one that stays.
  if (dismissal.kind == Kind::kLeft) group_.move_to(group_.size(), group_.size() + 1, false);
}

void Regrouper::start() {
  check_state_outlives_a_rank(lasting_.tensors);
  launch_.emplace(group_.member(), lasting_);
  const Turn turn = regroup(Point::kElsewhere);
  STEPWELL_CHECK(turn == Turn::kRegrouped);
}

std::optional<Lane> Regrouper::next_lane() {
  if (in_step() && lanes()->lanes_done()) return std::nullopt;
  for (std::optional<Lane> lane;;) {
    const bool done = attempt([&] {
      spent_sum_.reset();
      admit_newcomers(0);
      lane = lanes()->next_lane();
      if (!lane) agree_on_sum();
    });
    if (done && lane) return lane;
    const Turn turn = done ? Turn::kBehind : regroup(Point::kLanes);
    if (turn == Turn::kRegrouped) continue;
    if (turn == Turn::kDismissed || !member_.has_sum()) throw out_of_step();
    member_.return_sum();
    return std::nullopt;
  }
}

void Regrouper::agree_on_sum() {
  lanes()->sum_early();
  member_.take_sum();

  const std::optional<Duration> wanted = launch_->regroup_wanted_for();
  const bool now = wanted && (*wanted > kRegroupPatience || !lasting_.mailbox.with(&Rank::saving));
  const bool has_news = group_.rank() == 0 && !(news_.metadata.empty() &&
                                                news_.side_files.empty() && news_.metrics.empty());
  RankLink& link = generation_->link();
  const Poll poll = poll_of(link);
  const Doing meeting(lasting_.mailbox, Activity::kMeeting, "the gradient sum");
  without_blame(link, "the gradient sum", [&] {
    const std::uint8_t flags =
        links_->meet((now ? kWantsRegroup : 0) | (has_news ? kHasNews : 0), poll);
    if ((flags & kHasNews) != 0) spread_extras(*links_, news_, lasting_, poll);
    regroup_due_ = regroup_due_ || (flags & kWantsRegroup) != 0;
  });
  news_ = {};
}

void Regrouper::ready(std::size_t from) {
  attempt([&] { lanes()->ready(from); });
}

void Regrouper::guard() {
  attempt([&] { generation_->guard(); });
}

void Regrouper::arrive(std::int64_t step, bool save) {
  put_join_off();
  const std::int64_t every = lasting_.options.checkpoint.every_steps;
  save = member_.take_owed_save() || save || (every > 0 && step % every == 0);
  member_.arrive(step);
  const bool arrived = attempt([&] { generation_->arrive(step, save); });
  lasting_.step = step;
  if (!arrived && save) lose_save(step);
  if (arrived && regroup_due_ && !lasting_.stopping() && !lasting_.complete() &&
      attempt([&] { generation_->disband(); })) {
    training_ = false;
    // That save failed in storage, and the master that would have tried again is gone.
    if (lasting_.mailbox.with(&Rank::save_problem)) member_.owe_save();
  }
  regroup_at_step_end();
}

void Regrouper::save() {
  // Or a program that saves at every step would get none. That step goes unsaved instead.
  if (join_ && joins_put_off_ >= kMaxJoinsPutOff) {
    attempt([&] { admit_newcomers(kPutsSaveOff); });
    if (!training_) (void)regroup(Point::kElsewhere);
  }
  put_join_off();
  if (saves_put_off_at_ == lasting_.step) return;
  if (!attempt([&] { generation_->save(); })) lose_save(lasting_.step);
  regroup_at_step_end();
}

void Regrouper::regroup_at_step_end() {
  while (!training_ && !in_step() && regroup(Point::kStepEnd) == Turn::kRegrouped) {
    if (!may_save_now_ || !member_.take_owed_save()) return;
    if (!attempt([&] { generation_->save(); })) lose_save(lasting_.step);
  }
}

std::optional<Problem> Regrouper::wait_for_save() {
  std::optional<Problem> problem;
  // Only the next generation can tell whether the save was published.
  if (!attempt([&] { problem = generation_->wait_for_save(); }) && !in_step()) {
    (void)regroup(Point::kElsewhere);
  }
  return problem || outcome_ ? problem : lost_save();
}

Outcome Regrouper::finish(bool with_save) {
  put_join_off();
  while (!outcome_) {
    // The program may have changed its state since, so that save cannot be made again.
    if (training_ && !with_save && !lasting_.mailbox.with(&Rank::saving)) {
      if (const std::optional<Problem> lost = lost_save()) throw Error(lost->code, lost->message);
    }
    if (attempt([&] { outcome_ = generation_->finish(with_save); })) {
      launch_->send(to_launch::Finished{outcome_ == Outcome::kStopped});
    } else if (regroup(Point::kElsewhere) == Turn::kBehind) {
      throw out_of_step();
    }
  }
  return *outcome_;
}

Error Regrouper::fail(const Error& error, bool blame_this_rank) {
  if (failure_) return *failure_;
  Error failure = generation_ ? generation_->fail(error, blame_this_rank) : error;
  // A rank's loss may have ended the generation first.
  if (lasting_.regroups_after(failure.code())) failure = error;
  const Problem problem{failure.code(), failure.what()};
  if (planned_ && !outcome_) launch_->send(to_launch::Failed{problem});
  if (!launch_ && error.code() == ErrorCode::kInvalid)
    LaunchEvents(lasting_.options).failed(problem, {});
  training_ = false;
  return failure_.emplace(std::move(failure));
}

}  // namespace stepwell
