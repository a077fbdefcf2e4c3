#include "tests/simulator/readers.h"

#include "storage/run/reading/following.h"
#include "storage/run/reading/reading.h"
#include "tests/simulator/faulty_store.h"
#include "tests/simulator/weights.h"

namespace stepwell::sim {
namespace {

class Visitor {
 public:
  Visitor(World& world, Process& process, const std::string& name)
      : world_(world),
        process_(process),
        view_(std::make_shared<RunView>(
            std::string(kLocation),
            ReaderOptions{.name = name,
                          .pin_timeout = world.units(world.random.pick({5, 10})),
                          .log = [](LogLevel /*level*/, std::string_view /*text*/) {}},
            world.env_for(process), [&](std::string_view /*location*/, const Env& /*env*/) {
              return open_faulty_store(world, process);
            })) {}

  void read_one() {
    attempt([&] {
      const char* which = world_.random.pick({"latest", "latest", "1", "2"});
      Checkpoint checkpoint = Reading(view_).open(which);
      use(checkpoint);
    });
  }

  void follow() {
    const FollowOptions options{.latest_only = world_.random.one_in(4),
                                .timeout = world_.units(30)};
    std::optional<Following> following;
    for (bool more = true; more;) {
      attempt([&] {
        if (!following) following.emplace(view_, options);
        std::optional<Checkpoint> checkpoint = following->next();
        more = checkpoint.has_value();
        if (more) use(*checkpoint);
      });
      more = more && process_.alive && !found_nothing_;
    }
  }

  void collect() {
    attempt([&] { Reading(view_).collect({.passed_over = world_.random.one_in(2)}); });
  }

  void audit() {
    world_.scheduler.sleep(world_.climate.absence_lag);
    Reading reading(view_);
    std::set<std::string> ids;
    for (const CheckpointInfo& info : reading.list(true)) ids.insert(info.id);
    world_.oracle.reader_listed(ids);
    for (const auto& problem : reading.verify("").problems) {
      // An entry that a stalled writer left in a purged number breaks the chain, and does no harm.
      const bool stray = world_.oracle.has_strays() && problem.message.ends_with("entry before it");
      if (!stray) world_.fail("{}", problem.message);
    }
    world_.count("audits");
  }

 private:
  void use(Checkpoint& checkpoint) {
    const std::string& id = checkpoint.info().id;
    world_.trace("has opened {}", id);
    if (world_.strikes(4)) world_.freeze(process_, world_.long_time());
    world_.scheduler.sleep(world_.strikes(3) ? world_.long_time() : Duration::zero());
    Weights weights{};
    try {
      checkpoint.read(read_into(weights));
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kNotFound) world_.fail("a file is missing: {}", error.what());
      if (error.code() == ErrorCode::kRetired) {
        const bool could_pin = process_.may_write && world_.disk_full_until == Instant();
        world_.oracle.reader_was_told_retired(id, process_, could_pin);
      }
      throw;
    }
    if (weights != weights_of(id)) world_.fail("{} read wrong bytes from {}", process_.name, id);
    world_.count("reads");
    checkpoint.report({{"loss", world_.random.between(0, 9)}});
  }

  template <typename Work>
  void attempt(const Work& work) {
    try {
      work();
    } catch (const Error& error) {
      if (!process_.alive) return;
      world_.trace("fails: {}", error.what());
      const ErrorCode code = error.code();
      found_nothing_ = code == ErrorCode::kNotFound;
      if (!found_nothing_ && code != ErrorCode::kRetired && code != ErrorCode::kStorage &&
          code != ErrorCode::kTimeout && code != ErrorCode::kNoSpace) {
        world_.fail("{} was told: {}", process_.name, error.what());
      }
    }
  }

  World& world_;
  Process& process_;
  std::shared_ptr<RunView> view_;
  bool found_nothing_ = false;
};

Process& start(World& world, std::string_view role, void (Visitor::*work)(),
               std::string_view name = "") {
  Process& process = world.start_process(fmt::format("{} {}", role, world.processes.size() + 1),
                                         world.random.between(0, kHosts - 1));
  world.spawn(process, [&world, &process, work, name] {
    (Visitor(world, process, std::string(name)).*work)();
    world.scheduler.kill(process);
  });
  return process;
}

}  // namespace

void start_reader(World& world) {
  const bool may_write = !world.random.one_in(3);
  start(world, "reader", &Visitor::read_one).may_write = may_write;
}

void start_follower(World& world) {
  const bool may_write = !world.random.one_in(4);
  const std::string_view name = world.random.one_in(3) ? "" : kEvaluatorName;
  start(world, "follower", &Visitor::follow, name).may_write = may_write;
  if (!name.empty() && world.random.one_in(2)) start(world, "peer", &Visitor::follow, name);
}

void start_gc(World& world) { start(world, "gc", &Visitor::collect); }

void start_audit(World& world) { start(world, "audit", &Visitor::audit); }

}  // namespace stepwell::sim
