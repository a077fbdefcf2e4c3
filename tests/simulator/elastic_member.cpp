#include "tests/simulator/elastic_member.h"

#include <numeric>

#include "base/overloaded.h"

namespace stepwell::sim {
namespace {

std::uint64_t scrambled(std::uint64_t value) { return Random(value).next(); }

std::uint64_t lane_gradient(std::uint64_t state, int lane) {
  return scrambled(state + static_cast<std::uint64_t>(lane));
}

// A step changes the state as it begins, as a loader's place does, and again with its sum.
std::uint64_t undisturbed_state(std::int64_t steps) {
  std::uint64_t state = 0;
  for (std::int64_t step = 0; step < steps; ++step) {
    ++state;
    std::uint64_t sum = 0;
    for (int lane = 0; lane < ElasticMember::kLanes; ++lane) sum += lane_gradient(state, lane);
    state = scrambled(state ^ sum);
  }
  return state;
}

}  // namespace

ElasticMember::ElasticMember(World& world, const RunOptions& options, Process& process,
                             Launch launch)
    : world_(world), options_(options), process_(process), launch_(std::move(launch)) {
  world.spawn(process, [this] { main(); });
}

void ElasticMember::main() {
  world_.scheduler.sleep(world_.random.up_to(world_.units(world_.random.pick({1, 8}))));
  pulse();
  try {
    regroup(Point::kElsewhere);
    while (!dismissed_ && step_ < options_.steps && !stopping()) {
      ++state_;
      const std::uint64_t sum = sum_lanes();
      world_.scheduler.sleep(world_.random.up_to(world_.units(1) / 2));
      state_ = scrambled(state_ ^ sum);
      arrive();
    }
    finish();
  } catch (const Error& error) {
    if (!process_.alive) return;
    world_.trace("fails: {}", error.what());
    has_failed_ = true;
    if (error.code() == ErrorCode::kNotOwner) world_.oracle.generation_was_refused(plan_.owner);
    if (error.code() == ErrorCode::kMismatch) world_.fail("{}: {}", process_.name, error.what());
    if (training_) job_->send(plan_.rank, to_master::Failure{{error.code(), error.what()}});
    launch_.send(to_launch::Failed{{error.code(), error.what()}});
  }
  // Background threads get a moment to end their work.
  world_.scheduler.sleep(world_.random.up_to(world_.units(4)));
  world_.scheduler.kill(process_);
}

void ElasticMember::pulse() {
  launch_.send(pulse_);
  world_.scheduler.after(options_.timeouts.rank / 6, &process_, [this] { pulse(); });
}

void ElasticMember::receive(const ToMember& message) {
  const auto abandon = [&](const std::string& why) {
    abandoned_ = Problem{ErrorCode::kRankFailed, why};
    if (training_) rank_->end_generation(*abandoned_);
  };
  std::visit(
      Overloaded{[&](const to_member::Abandon& order) { abandon(order.why); },
                 [&](const to_member::RegroupWanted& order) { wanted_of_ = order.generation; },
                 [&](const to_member::Stop&) { stop_asked_ = true; },
                 [&](const to_member::Dismissal& order) {
                   orders_.push_front(message);
                   if (order.kind == to_member::Dismissal::Kind::kFailed) abandon(order.why);
                 },
                 [&](const to_member::Plan&) {
                   abandoned_.reset();
                   orders_.push_back(message);
                 },
                 [&](const to_member::CatchUp&) { orders_.push_back(message); }},
      message);
  world_.scheduler.notify(process_);
}

void ElasticMember::note_death() {
  if (rank_ == nullptr || dismissed_ || has_failed_) return;
  if (!training_ || pulse_.declared > Duration::zero()) world_.count("deaths during a regroup");
  if (training_ && in_sum_) world_.count("deaths during a sum");
  if (training_ && rank_->protocol().saving()) world_.count("deaths during a save");
  rank_->leave();
}

std::uint64_t ElasticMember::sum_lanes() {
  std::uint64_t sum = 0;
  const auto work = [&] {
    if (stop_asked_) job_->send(plan_.rank, to_master::StopRequest{"was asked to stop"});
    world_.scheduler.sleep(world_.random.up_to(world_.units(2)));
    std::uint64_t own = 0;
    for (int lane = plan_.rank; lane < kLanes; lane += job_->size()) {
      own += lane_gradient(state_, lane);
    }
    ++pulse_.changes;
    in_sum_ = true;
    const std::vector<std::uint64_t> parts = job_->all_gather(plan_.rank, own);
    sum = std::reduce(parts.begin(), parts.end());
    member_.take_sum();
    // Chance seldom hits the moment in which only some ranks get past the barrier.
    if (job_->size() > 2 && world_.strikes(12)) {
      world_.scheduler.after(world_.random.up_to(world_.units(1) / 3), nullptr,
                             [this] { world_.scheduler.kill(process_); });
    }
    const auto wishes = job_->all_gather(plan_.rank, wanted_of_ == plan_.generation ? 1 : 0);
    regroup_due_ = std::ranges::max(wishes) > 0;
  };
  for (;;) {
    const bool done = attempt(work);
    in_sum_ = false;
    const Turn turn = done ? Turn::kBehind : regroup(Point::kLanes);
    if (turn == Turn::kRegrouped) {
      world_.count("steps done again");
      continue;
    }
    if (turn == Turn::kDismissed || !member_.has_sum()) {
      throw Error(ErrorCode::kMismatch, "the others have gone further than this member can");
    }
    if (!done) world_.count("members that caught up");
    member_.return_sum();
    return sum;
  }
}

void ElasticMember::arrive() {
  const std::int64_t every = options_.checkpoint.every_steps;
  ++step_;
  ++pulse_.changes;
  check_state();
  const bool save = member_.take_owed_save() || (every > 0 && step_ % every == 0);
  member_.arrive(step_);
  const bool arrived = attempt([&] { rank_->arrive(step_, save); });
  if (!arrived && save) member_.owe_save();
  if (arrived && regroup_due_ && !stopping() && step_ < options_.steps &&
      attempt([&] { rank_->disband(); })) {
    if (rank_->protocol().save_problem()) member_.owe_save();
    leave_generation();
  }
  while (!training_ && regroup(Point::kStepEnd) == Turn::kRegrouped) {
    const bool may_save = plan_.at_step_end && plan_.holders == job_->size();
    if (!may_save || !member_.take_owed_save()) return;
    if (!attempt([&] { rank_->save(); })) member_.owe_save();
  }
}

void ElasticMember::finish() {
  const auto work = [&] {
    (void)job_->all_gather(plan_.rank, 0);
    rank_->save_last();
    if (plan_.rank == 0) job_->finish(step_ >= options_.steps, step_);
    rank_->await([&] { return rank_->protocol().ended() && !rank_->problem(); });
  };
  while (!dismissed_) {
    if (attempt(work)) {
      dismissed_ = true;
      launch_.send(to_launch::Finished{step_ < options_.steps});
    } else if (regroup(Point::kElsewhere) == Turn::kBehind) {
      throw Error(ErrorCode::kMismatch, "the others have gone on past the run's end");
    }
  }
}

// False if the generation has ended, before `work` or during it.
bool ElasticMember::attempt(const std::function<void()>& work) {
  if (!training_) return false;
  try {
    if (const auto& problem = rank_->problem()) throw Error(problem->code, problem->message);
    work();
    return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kRankFailed) throw;
    problem_ = rank_->problem().value_or(Problem{error.code(), error.what()});
    if (rank_->protocol().saving()) member_.owe_save();
    leave_generation();
    return false;
  }
}

void ElasticMember::leave_generation() {
  stop_agreed_ = stopping();
  training_ = false;
  pulse_.declared = {};
  rank_->leave();
}

ElasticMember::Turn ElasticMember::regroup(Point point) {
  while (!training_ && !dismissed_) {
    to_launch::Ready ready = member_.ready(point == Point::kStepEnd);
    ready.stopping = stop_agreed_;
    ready.problem = problem_;
    ready.was_master = plan_.generation > 0 && plan_.rank == 0;
    ready.address = std::to_string(process_.id);
    ready.lanes = kLanes;
    ready.rank_timeout = options_.timeouts.rank;
    ready.start_timeout = options_.timeouts.start;
    launch_.send(ready);

    world_.scheduler.await([&] { return !orders_.empty(); });
    const ToMember order = std::move(orders_.front());
    orders_.pop_front();
    if (std::holds_alternative<to_member::CatchUp>(order)) return Turn::kBehind;
    if (const auto* dismissal = std::get_if<to_member::Dismissal>(&order)) {
      dismissed_ = true;
      if (dismissal->kind == to_member::Dismissal::Kind::kFailed)
        throw Error(ErrorCode::kRankFailed, dismissal->why);
    } else {
      enter(std::get<to_member::Plan>(order));
    }
  }
  return dismissed_ ? Turn::kDismissed : Turn::kRegrouped;
}

void ElasticMember::enter(const to_member::Plan& plan) {
  if (const auto own = member_.ready(false).position; own && own != plan.position) {
    world_.fail("a plan goes on from step {}, but this member stands at {}", plan.position.step,
                own->step);
    throw Error(ErrorCode::kFailed, "out of step");
  }
  member_.follow(plan);
  plan_ = plan;
  job_ = &launch_.generation(plan.generation);
  rank_ = &job_->rank(plan.rank);
  training_ = true;
  problem_.reset();
  regroup_due_ = false;
  stop_agreed_ = plan.stopping;
  pulse_ = {pulse_.changes + 1, options_.timeouts.start};
  if (abandoned_) rank_->end_generation(*abandoned_);
  attempt([&] {
    if (plan.rank == 0) job_->start_master();
    const std::uint64_t given = job_->all_gather(plan.rank, state_).front();
    // Nor the one in which a new master has yet to claim the run.
    if (plan.rank == 0 && plan.holders > 1 && world_.strikes(6)) {
      world_.freeze(process_, options_.timeouts.rank + world_.long_time());
    }
    rank_->start();
    pulse_.declared = {};
    if (!member_.has_state()) {
      step_ = rank_->protocol().progress.step;
      state_ = plan.holders == 0 ? undisturbed_state(step_) : given;
      if (plan.holders > 0) world_.count("members that joined");
      check_state();
    }
    member_.start(step_);
    launch_.send(to_launch::Started{plan.generation, step_});
  });
}

void ElasticMember::check_state() {
  if (state_ == undisturbed_state(step_)) return;
  world_.fail("{} does not hold the undisturbed state at step {}", process_.name, step_);
}

}  // namespace stepwell::sim
