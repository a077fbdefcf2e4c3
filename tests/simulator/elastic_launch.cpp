#include "tests/simulator/elastic_launch.h"

#include "base/text.h"

namespace stepwell::sim {

ElasticLaunch::ElasticLaunch(World& world, RunOptions options, int number)
    : world_(world),
      options_(std::move(options)),
      number_(number),
      ranks_(world.random.pick({1, 2, 3, 3, kMaxRanks, kMaxRanks})),
      standby_(world.random.one_in(3)),
      process_(world.start_process(fmt::format("launch {}", number), 0)),
      rendezvous_({ranks_, world.random.one_in(4) ? world.random.between(1, ranks_) : 1,
                   [&world] { return fmt::format("{:08x}", world.random.next() >> 32U); }}) {
  options_.elastic = true;
  for (int rank = 0; rank < ranks_; ++rank) start_member();
  world.scheduler.after({}, &process_, [this] { tick(); });
}

void ElasticLaunch::start_member() {
  const Id id = std::ssize(seats_);
  const int host = static_cast<int>(id) % kHosts;
  Process& process = world_.start_process(fmt::format("member {}.{}", number_, id), host);
  seats_.emplace_back().member = std::make_unique<ElasticMember>(
      world_, options_, process,
      ElasticMember::Launch{[this, id](const ToLaunch& message) { send_up(id, message); },
                            [this](std::int64_t generation) -> Job& {
                              return generations_.at(static_cast<std::size_t>(generation - 1));
                            }});
  process.on_death = [this, id] {
    seat(id).member->note_death();
    carry(seat(id).up, process_, [this, id] { obey(rendezvous_.lose(id, "died", world_.now())); });
  };
  rendezvous_.add(id, fmt::format("host{}", host), world_.now());
}

void ElasticLaunch::tick() {
  obey(rendezvous_.tick(world_.now()));
  const auto counts = [](const Seat& each) { return !each.removed && !each.on_notice; };
  const bool grows = rendezvous_.has_trained() && !rendezvous_.stopping() && !ending_;
  while (grows && std::ranges::count_if(seats_, counts) < ranks_ + (standby_ ? 1 : 0)) {
    start_member();
  }
  world_.scheduler.after(world_.units(2), &process_, [this] { tick(); });
}

void ElasticLaunch::carry(Instant& last_arrival, Process& receiver, std::function<void()> arrive) {
  const Duration delay = world_.random.up_to(world_.units(world_.strikes(20) ? 6 : 1) / 3);
  last_arrival =
      std::max({last_arrival, world_.now() + delay, receiver.frozen_until + Duration(1)});
  world_.scheduler.after(last_arrival - world_.now(), &receiver, std::move(arrive));
}

void ElasticLaunch::send_up(Id id, const ToLaunch& message) {
  carry(seat(id).up, process_, [this, id, frame = wire::encode(message)] {
    const ToLaunch arrived = wire::decode<ToLaunch>(frame).value();
    if (seat(id).removed && std::holds_alternative<to_launch::Ready>(arrived)) {
      world_.count("zombies that came back");
    }
    obey(rendezvous_.receive(id, arrived, world_.now()));
  });
}

// The agent's own link may be the slowest, so a member that was given up can run on for long.
void ElasticLaunch::kill_soon(Id id) {
  Process& process = seat(id).member->process();
  const Instant reachable = std::max({world_.now(), seat(id).down, process.frozen_until});
  const Duration delay = world_.calm() ? world_.units(1) : world_.long_time();
  world_.scheduler.after(reachable - world_.now() + delay, nullptr,
                         [this, &process] { world_.scheduler.kill(process); });
}

std::optional<ElasticLaunch::Id> ElasticLaunch::any_member() {
  std::vector<Id> ids;
  for (Id id = 0; id < std::ssize(seats_); ++id) {
    if (!seat(id).removed && seat(id).member->process().alive) ids.push_back(id);
  }
  if (ids.empty()) return std::nullopt;
  return ids[world_.random.next() % ids.size()];
}

void ElasticLaunch::disturb() {
  const std::optional<Id> id = any_member();
  if (!id) return;
  switch (world_.random.between(1, 12)) {
    case 1:
    case 2:
      return world_.freeze(seat(*id).member->process(), world_.long_time() + world_.long_time());
    case 3:
    case 4:
      return partition();
    case 5:
    case 6:
      world_.trace("{} gets notice", seat(*id).member->process().name);
      seat(*id).on_notice = true;
      return send_up(*id, to_launch::Notice{});
    case 7:
      if (world_.random.one_in(3)) obey(rendezvous_.stop(world_.now()));
      return;
    default:
      kill_one();
  }
}

// Another death often follows, while the first is being dealt with.
void ElasticLaunch::kill_one() {
  const std::optional<Id> id = any_member();
  if (!id) return;
  world_.count("ranks killed");
  world_.trace("{} is killed", seat(*id).member->process().name);
  world_.scheduler.kill(seat(*id).member->process());
  if (!world_.strikes(3)) return;
  world_.scheduler.after(world_.random.up_to(world_.units(6)), nullptr, [this] { kill_one(); });
}

// A host loses the other hosts, or `launch`, or both. It always reaches the storage.
void ElasticLaunch::partition() {
  const int host = world_.random.between(0, kHosts - 1);
  const int from = world_.random.between(1, 3);
  const Instant until = world_.now() + world_.long_time() + world_.long_time();
  world_.trace("host {} is cut off in way {} for {}", host, from,
               format_duration(until - world_.now()));
  world_.count("partitions");
  partitioned_ = true;
  for (Seat& each : seats_) {
    Process& process = each.member->process();
    if (process.host != host) continue;
    if (from != 1) process.cut_until = std::max(process.cut_until, until);
    if (from == 2) continue;
    each.up = std::max(each.up, until);
    each.down = std::max(each.down, until);
  }
}

void ElasticLaunch::obey(const Rendezvous::Orders& orders) {
  for (const auto& order : orders) std::visit([this](const auto& each) { obey(each); }, order);
  if (rendezvous_.finished()) end();
}

void ElasticLaunch::obey(const Rendezvous::Send& order) {
  const auto* plan = std::get_if<to_member::Plan>(&order.message);
  if (plan != nullptr && plan->rank == 0) {
    world_.trace("generation {} has processes {} at step {}: {}", plan->generation,
                 join(plan->addresses, ", "), plan->position.step, plan->change);
    std::vector<Process*> members;
    members.reserve(plan->addresses.size());
    for (const std::string& address : plan->addresses) {
      members.push_back(&world_.processes.at(std::stoul(address) - 1));
    }
    generations_.emplace_back(world_, options_, members, *plan);
    world_.oracle.generation_was_formed(plan->owner, number_, plan->generation);
    if (plan->generation > 1) world_.count("regroups");
  }
  ElasticMember& member = *seat(order.member).member;
  carry(seat(order.member).down, member.process(), [&member, frame = wire::encode(order.message)] {
    member.receive(wire::decode<ToMember>(frame).value());
  });
}

void ElasticLaunch::obey(const Rendezvous::Remove& order) {
  using Cause = Rendezvous::Remove::Cause;
  const ElasticMember& member = *seat(order.member).member;
  seat(order.member).removed = true;
  kill_soon(order.member);
  if (order.cause == Cause::kLeft) world_.count("members that left on notice");
  const bool troubled =
      partitioned_ || std::ranges::any_of(seats_, [](const Seat& each) {
        return each.member->process().frozen_until != Instant() || each.member->has_failed();
      });
  const bool lost = order.cause != Cause::kLeft && order.cause != Cause::kNotNeeded;
  if (lost && member.process().alive && !troubled) {
    world_.fail("{} was given up, though nothing had happened to it", member.process().name);
  }
}

void ElasticLaunch::obey(const Rendezvous::Fall& order) {
  world_.trace("falls to a restart: {}", order.why);
  world_.count("falls to a restart");
  end();
}

void ElasticLaunch::end() {
  if (std::exchange(ending_, true)) return;
  world_.scheduler.after(world_.units(6), &process_, [this] {
    for (Id id = 0; id < std::ssize(seats_); ++id) kill_soon(id);
    world_.scheduler.kill(process_);
  });
}

}  // namespace stepwell::sim
