#include "tests/simulator/job.h"

#include <numeric>

#include "base/error.h"
#include "storage/run/checkpoint/checkpoint_reader.h"
#include "storage/run/ownership/claim.h"

namespace stepwell::sim {

Job::Job(World& world, RunOptions options, int ranks, const std::string& name)
    : world_(world),
      options_(std::move(options)),
      has_collective_(!world.random.one_in(4)),
      links_(static_cast<std::size_t>(ranks)) {
  // Restarts on one host know at once that the last owner is gone, and keep a history short.
  const int first_host = world.random.one_in(3) ? world.random.between(0, kHosts - 1) : 0;
  for (int number = 0; number < ranks; ++number) {
    Process& process = world.start_process(fmt::format("{} rank {}", name, number),
                                           (first_host + number) % kHosts);
    process.on_death = [this, number] { hang_up(number); };
    Rank& added =
        *ranks_.emplace_back(std::make_unique<Rank>(world, *this, process, number, ranks));
    world.spawn(process, [&added] { added.main(); });
  }
  start_master();
}

Job::Job(World& world, RunOptions options, const std::vector<Process*>& members,
         to_member::Plan plan)
    : world_(world), options_(std::move(options)), plan_(std::move(plan)), links_(members.size()) {
  for (Process* member : members) {
    ranks_.push_back(
        std::make_unique<Rank>(world, *this, *member, size(), static_cast<int>(members.size())));
  }
}

void Job::start_master() {
  master_.emplace(MasterOptions{size(), options_.timeouts, options_.checkpoint}, now());
  for (int number = 0; number < size(); ++number) {
    master_->joined(number, fmt::format("host{}", rank(number).process().host), now());
  }
  on_master([this] { tick(); });
}

void Job::cut_link(int number, Duration duration) {
  world_.trace("the link of {} is cut for {}", rank(number).process().name,
               format_duration(duration));
  world_.count("links cut");
  Link& link = links_[static_cast<std::size_t>(number)];
  link.up = std::max(link.up, world_.now() + duration);
  link.down = std::max(link.down, world_.now() + duration);
}

// Like TCP: late, but once and in order.
void Job::carry(Instant& last_arrival, int from, int to, std::function<void()> arrive) {
  const Process& sender = rank(from).process();
  Process& receiver = rank(to).process();
  const Duration delay = world_.random.up_to(world_.units(world_.strikes(20) ? 3 : 1) / 3);
  last_arrival =
      std::max({last_arrival, world_.now() + delay, receiver.frozen_until + Duration(1)});
  if (sender.host != receiver.host) {
    last_arrival = std::max({last_arrival, sender.cut_until, receiver.cut_until});
  }
  world_.scheduler.after(last_arrival - world_.now(), &receiver,
                         [this, to, arrive = std::move(arrive)] {
                           if (!rank(to).has_left()) arrive();
                         });
}

void Job::send(int from, const ToMaster& message) {
  if (!rank(from).process().alive || rank(from).has_left()) return;
  carry(links_[static_cast<std::size_t>(from)].up, from, 0, [this, from, frame = encode(message)] {
    master_->receive(from, decode_to_master(frame).value(), now());
    perform_actions();
  });
}

void Job::send(int to, const ToRank& message) {
  carry(links_[static_cast<std::size_t>(to)].down, 0, to,
        [this, to, frame = encode(message)] { rank(to).receive(decode_to_rank(frame).value()); });
}

void Job::broadcast(const ToRank& message) {
  for (int number = 0; number < size(); ++number) send(number, message);
}

void Job::on_master(std::function<void()> event) {
  world_.scheduler.after({}, &rank(0).process(), [this, event = std::move(event)] {
    if (rank(0).has_left()) return;
    event();
    perform_actions();
  });
}

void Job::tick() {
  if (rank(0).has_left()) return;
  master_->tick(now());
  perform_actions();
  world_.scheduler.after(pulse_interval(), &rank(0).process(), [this] { tick(); });
}

void Job::hang_up(int number) {
  world_.trace("{} is gone", rank(number).process().name);
  // A rank may see a data link close, and leave, before the master has heard of the death.
  for (int other = 1; other < size() && options_.elastic; ++other) {
    if (rank(number).process().alive || world_.random.one_in(2)) continue;
    Instant unordered;
    carry(unordered, number, other,
          [this, other] { rank(other).end_generation({ErrorCode::kRankFailed, "a link closed"}); });
  }
  if (number != 0) {
    carry(links_[static_cast<std::size_t>(number)].up, number, 0, [this, number] {
      if (!master_) return;
      master_->left(number, "its connection closed", now());
      perform_actions();
    });
    return;
  }
  for (int other = 1; other < size(); ++other) {
    if (options_.elastic) {
      carry(links_[static_cast<std::size_t>(other)].down, 0, other,
            [this, other] { rank(other).lose_master(); });
      continue;
    }
    // The others linger, and a writer among them may yet publish.
    Process& process = rank(other).process();
    world_.scheduler.after(world_.random.up_to(world_.units(4)), &process,
                           [this, &process] { world_.scheduler.kill(process); });
  }
}

// A rank that dies meanwhile reaches some and not others.
std::vector<std::uint64_t> Job::all_gather(int number, std::uint64_t value) {
  Link& own = links_[static_cast<std::size_t>(number)];
  const std::size_t gather = ++own.gathers;
  for (int to = 0; to < size(); ++to) {
    Instant unordered;
    carry(unordered, number, to, [=, this] {
      if (!rank(number).process().alive) return;
      links_[static_cast<std::size_t>(to)].gathered[gather][number] = value;
      world_.scheduler.notify(rank(to).process());
    });
  }
  rank(number).await([&] { return std::ssize(own.gathered[gather]) == size(); });
  std::vector<std::uint64_t> values;
  for (const auto& [from, each] : own.gathered[gather]) values.push_back(each);
  return values;
}

void Job::open_run() {
  const std::shared_ptr<Store>& store = rank(0).store();
  const Env& env = rank(0).env();
  RunLog log(store, env);
  std::optional<StartingPoint> start;
  if (plan_.holders == 0) start.emplace(options_, store, env, log.refresh());
  ClaimRequest request{{.process = this_process(),
                        .ranks = size(),
                        .owner_timeout = options_.timeouts.owner,
                        .keep = options_.keep},
                       options_.takeover};
  request.claim.owner = plan_.owner;
  request.succeeds = plan_.succeeds;
  const entry::Claim claim = claim_run(*store, log, env, request);
  duties_.emplace(store, env, claim, [this](const Error& error) {
    on_master([this, error] { master_->fail({error.code(), error.what()}, now()); });
  });
  stepwell::Rank::Start settled{claim.owner};
  if (start) {
    settled = restore(*start, log, claim.owner);
  } else {
    settled.step = plan_.position.step;
    if (const auto* latest = log.state().latest()) settled.resumed_step = latest->published.id.step;
  }
  for (const auto& each : ranks_) each->connect(log.state().run_id, settled);
  on_master([this, turn = log.state().published_count] {
    std::vector<int> writers(ranks_.size());
    std::iota(writers.begin(), writers.end(), 0);
    master_->begin_training({std::move(writers), turn}, now());
    duties_->begin_retention();
    broadcast(to_rank::RoundAnswer{});
  });
}

stepwell::Rank::Start Job::restore(StartingPoint& start, RunLog& log, const std::string& owner) {
  start.plan(log.state());
  while (const StartingPoint::Candidate* candidate = start.candidate()) {
    const std::string damage = load(candidate->id, candidate->manifest_hash);
    if (!damage.empty()) {
      start.reject(log, owner, damage);
      continue;
    }
    const std::int64_t step = candidate->id.step;
    start.accept(log, owner);
    return {owner, step};
  }
  return {owner};
}

// Returns the damage that it found.
std::string Job::load(const CheckpointId& id, const std::string& manifest_hash) {
  try {
    Weights weights{};
    CheckpointReader(rank(0).store(), rank(0).env(), id, manifest_hash).read(read_into(weights));
    if (weights != weights_of(id.str())) world_.fail("a job loaded wrong bytes from {}", id.str());
    return "";
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDamaged) throw;
    return error.what();
  }
}

void Job::finish(bool completed, std::int64_t step) {
  using Logged = entry::Finish::Outcome;
  duties_->finish({.outcome = completed ? Logged::kCompleted : Logged::kStopped, .step = step},
                  [this](const std::optional<Error>& error) {
                    on_master([this, error] {
                      if (error) return master_->fail({error->code(), error->what()}, now());
                      master_->complete();
                    });
                  });
}

void Job::disband() {
  on_master([this] { master_->complete(); });
}

void Job::meet(int number, std::int64_t step) {
  if (!has_collective_) return;
  links_[static_cast<std::size_t>(number)].met_at = step;
  const auto all_there = [&] {
    return std::ranges::all_of(links_, [&](const Link& link) { return link.met_at >= step; });
  };
  if (all_there()) {
    for (const auto& each : ranks_) world_.scheduler.notify(each->process());
  }
  world_.scheduler.await(all_there);
}

void Job::acted(std::size_t decision, std::int64_t step) {
  const auto [first, is_first] = acted_at_.try_emplace(decision, step);
  if (!is_first) world_.count("decisions that ranks agreed on");
  if (first->second != step) {
    world_.fail("ranks acted on one decision at steps {} and {}", first->second, step);
  }
}

void Job::perform_actions() {
  for (Action& next : master_->take_actions()) {
    std::visit([this](auto& alternative) { perform(alternative); }, next);
  }
}

void Job::perform(action::Log& action) {
  if (action.text.find("replaces the writer") != std::string::npos)
    world_.count("writers replaced");
  world_.trace("says: {}", action.text);
}

void Job::perform(action::Abandon& action) {
  duties_->abandon({action.id, action.reason},
                   [this, number = action.number](std::optional<int> writer) {
                     if (writer) world_.count("abandons that came too late");
                     on_master([=, this] { master_->abandoned(number, writer, now()); });
                   });
}

void Job::perform(action::Settled& action) {
  if (!action.published) return;
  world_.oracle.job_was_told_published(action.id.str());
  duties_->collect_soon();
}

void Job::perform(action::Fail& action) {
  const auto& [code, message, culprits] = action.problem;
  world_.trace("fails: {}", message);
  if (code == ErrorCode::kNotOwner) world_.count(duties_ ? "jobs fenced" : "claims refused");
  // Nothing here damages a file, and all ranks run the same program.
  if (code == ErrorCode::kDamaged || code == ErrorCode::kMismatch || code == ErrorCode::kInvalid) {
    world_.fail("a job failed with: {}", message);
  }
}

void Job::perform(action::Close& action) {
  const auto release = [this] { broadcast(to_rank::End{}); };
  const bool regroups = options_.elastic && action.problem.code == ErrorCode::kRankFailed;
  if (!duties_ || regroups || action.problem.code == ErrorCode::kNotOwner) return release();
  world_.scheduler.after(world_.units(8), &rank(0).process(), release);
  duties_->finish({.message = action.problem.message},
                  [this, release](const std::optional<Error>& /*error*/) { on_master(release); });
}

}  // namespace stepwell::sim
