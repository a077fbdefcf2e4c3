#include "tests/simulator/history.h"

#include <algorithm>

#include "tests/simulator/elastic_launch.h"
#include "tests/simulator/job.h"
#include "tests/simulator/readers.h"

namespace stepwell::sim {
namespace {

// Plays the launcher, the users and the cluster's bad luck.
class History {
 public:
  explicit History(World& world) : world_(world), random_(world.random) {
    options_.steps = world.climate.steps;
    options_.timeouts = {.rank = world.units(random_.pick({18, 60})),
                         .owner = world.units(15),
                         .start = std::chrono::hours(1),
                         .save = world.units(12),
                         .writer = world.units(6) + world.units(random_.pick({0, 8}))};
    options_.checkpoint = {.every_steps = random_.pick({1, 1, 1, 2, 0}),
                           .every_time = world.units(random_.pick({0, 0, 1, 4})),
                           .max_failures = 3,
                           .retry_after = world.units(1)};
    Keep& keep = options_.keep;
    keep.last = random_.pick<std::int64_t>({1, 1, 1, 1, 1, 2, Keep::kAll});
    keep.unscored = random_.between(0, 2);
    if (random_.one_in(6)) keep.grace = world.units(3);
    if (random_.one_in(6)) keep.best = Best{"loss", Best::Mode::kMin};
    if (random_.one_in(8)) keep.evaluators = {std::string(kEvaluatorName)};
  }

  void play() {
    // Time for the longest stall, a few restarts and the whole of the training.
    const Instant deadline =
        world_.climate.calm_at + world_.units(300 + 30 * static_cast<int>(options_.steps));
    supervise();
    while (!world_.violation && world_.now() < deadline && world_.scheduler.run_next()) continue;
    if (!over_) world_.fail("no progress: the faults have long ended, but the run has not");
    if (!world_.violation && (options_.steps > 4 || random_.one_in(16))) {
      start_audit(world_);
      while (world_.scheduler.run_next()) continue;
    }
    over_ = true;
    for (Process& process : world_.processes) world_.scheduler.kill(process);
    while (world_.scheduler.run_next()) continue;
  }

 private:
  void supervise() {
    if (over_) return;
    const bool complete = world_.oracle.completed_at(options_.steps);
    if (complete && std::ranges::none_of(world_.processes, &Process::alive)) {
      over_ = true;
      world_.end_faults();
      return;
    }
    const bool launched = !launches_.empty() && launches_.back().running();
    if (!complete && !launched && std::ranges::none_of(jobs_, &Job::running)) {
      world_.climate.elastic ? start_elastic_job() : start_job(options_);
    } else if (!complete && launched) {
      if (world_.strikes(incidents_))
        random_.one_in(12) ? start_rival() : launches_.back().disturb();
    } else if (!complete && world_.strikes(incidents_)) {
      cause_incident();
    }
    if (!complete && world_.oracle.has_run() && world_.strikes(visitors_)) {
      random_.pick({start_reader, start_reader, start_reader, start_follower, start_gc})(world_);
    }
    if (world_.climate.purge_age > Duration::zero()) purge();
    world_.scheduler.after(random_.up_to(world_.units(4)), nullptr, [this] { supervise(); });
  }

  // As a scratch file system does: a scan finds the old files, and they go later, in any order.
  // The limit spares the newest checkpoint, and the run must then be whole.
  void purge() {
    const Instant limit =
        std::min(world_.now() - world_.climate.purge_age, world_.oracle.newest_saved_at());
    for (const auto& [key, object] : world_.disk) {
      if (!key.starts_with("log/") || object.touched_at >= limit || !doomed_.insert(key).second)
        continue;
      const Duration delay =
          world_.climate.absence_lag + random_.up_to(world_.units(random_.pick({1, 200})));
      world_.scheduler.after(delay, nullptr, [this, key = key, limit] {
        doomed_.erase(key);
        const auto found = world_.disk.find(key);
        if (over_ || found == world_.disk.end() || found->second.touched_at >= limit) return;
        world_.trace("the purge takes {}", key);
        world_.disk.erase(found);
        world_.oracle.purged(key);
      });
    }
  }

  void start_job(RunOptions options) {
    jobs_.emplace_back(world_, std::move(options), random_.pick({1, 1, 2, 2, 2, 3, kMaxRanks}),
                       fmt::format("job {}", jobs_.size() + 1));
    world_.count("jobs");
  }

  void start_elastic_job() {
    launches_.emplace_back(world_, options_, static_cast<int>(launches_.size()) + 1);
  }

  void start_rival() {
    RunOptions options = options_;
    options.takeover = !random_.one_in(3);
    if (random_.one_in(4)) options.from = random_.pick({"1", "2"});
    start_job(std::move(options));
  }

  void cause_incident() {
    Job& job = jobs_.back();
    const int rank = random_.between(0, job.size() - 1);
    // Under a purge, zombies are what is dangerous, if they sleep until their next number is free.
    const bool purges = world_.climate.purge_age > Duration::zero();
    switch (purges && random_.one_in(2) ? 6 : random_.between(1, 8)) {
      case 1:
        world_.count("ranks killed");
        world_.scheduler.kill(job.rank(rank).process());
        break;
      case 2:
      case 3:
        if (rank != 0) job.cut_link(rank, world_.long_time());
        break;
      case 4:
        job.send(rank, to_master::StopRequest{"got a signal"});
        break;
      case 5:
        if (world_.climate.local) world_.disk_full_until = world_.now() + world_.long_time();
        break;
      case 6: {
        // A zombie: suspended for long enough to be replaced, and then it carries on.
        const Duration time =
            world_.units(purges ? random_.between(20, 120) : random_.between(5, 40));
        for (int each = 0; each < job.size(); ++each) world_.freeze(job.rank(each).process(), time);
        start_rival();
        break;
      }
      default:
        start_rival();
    }
  }

  World& world_;
  Random& random_;
  int incidents_ = random_.pick({0, 6, 6, 15});
  int visitors_ = random_.pick({0, 3, 6, 12});
  RunOptions options_;
  std::deque<Job> jobs_;
  std::deque<ElasticLaunch> launches_;
  std::set<std::string> doomed_;  // keys that the purge has found
  bool over_ = false;
};

}  // namespace

Ending play_history(std::uint64_t seed, Scheduler& scheduler, Totals& totals, bool tracing) {
  scheduler.reset();
  World world(seed, scheduler, totals, tracing);
  History(world).play();
  totals.add("events", scheduler.events());
  return {world.violation, world.random.next() + scheduler.events()};
}

}  // namespace stepwell::sim
