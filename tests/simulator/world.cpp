#include "tests/simulator/world.h"

#include "base/error.h"

namespace stepwell::sim {
namespace {

using namespace std::chrono_literals;

World* current_world = nullptr;

class SimulatedClock final : public Clock {
 public:
  SimulatedClock(Scheduler& scheduler, Duration offset) : scheduler_(scheduler), offset_(offset) {}

  [[nodiscard]] Instant now() const override { return scheduler_.now() + offset_; }
  [[nodiscard]] std::int64_t unix_ms() const override { return now().time_since_epoch() / 1ms; }
  void sleep(Duration duration) const override { scheduler_.sleep(duration); }

 private:
  Scheduler& scheduler_;
  Duration offset_;
};

}  // namespace

Climate::Climate(Random& random) : local(!random.one_in(4)), unit(local ? 20ms : 200ms) {
  if (local && random.one_in(3)) absence_lag = random.pick({1, 3, 12}) * unit;
  steps = random.between(2, 4);
  if (random.one_in(40)) steps = random.between(8, 20);
  if (random.one_in(1000)) steps = random.between(40, 80);
  if (local && random.one_in(20)) {
    // No entry can go before there is a summary.
    steps = random.between(18, 28);
    purge_age = absence_lag + random.between(6, 12) * unit;
  }
  elastic = random.one_in(6);
  if (elastic) steps = std::max<std::int64_t>(steps, random.between(4, 12));
  calm_at += (elastic ? random.between(10, 24) : random.between(3, 10)) * steps * unit;
  // An elastic job must live long enough to meet the faults that are its own.
  const auto rate = [&](int often) {
    return random.pick({0, 0, often, 4 * often}) * (elastic ? 8 : 1);
  };
  crashes = rate(15);
  power_losses = rate(20);
  failed_writes = rate(4);
  failed_reads = rate(25);
  stalls = rate(20);
  freezes = rate(60);
}

World::World(std::uint64_t seed, Scheduler& events, Totals& totals, bool tracing)
    : scheduler(events), random(seed), climate(random), totals_(totals), tracing_(tracing) {
  current_world = this;
  trace("{} steps on a {} that hides new files for up to {}; faults end at {}", climate.steps,
        climate.local ? "file system" : "bucket", format_duration(climate.absence_lag),
        format_duration(climate.calm_at.time_since_epoch()));
}

World::~World() { current_world = nullptr; }

World& World::current() { return *current_world; }

Process& World::start_process(std::string name, int host) {
  const int id = static_cast<int>(processes.size()) + 1;
  Process& process = processes.emplace_back(Process{id, host, std::move(name)});
  trace("{} starts as process {} on host {}", process.name, id, host);
  return process;
}

Env World::env_for(const Process& process) {
  return {std::make_shared<SimulatedClock>(scheduler, random.up_to(1000h)),
          [this] { return random.next(); },
          Logger([this, &process](LogLevel /*level*/, std::string_view text) {
            if (process.alive) trace("says: {}", text);
          })};
}

void World::spawn(Process& process, std::function<void()> body) {
  scheduler.spawn(process, [this, &process, body = std::move(body)] {
    try {
      body();
    } catch (const std::exception& error) {
      if (process.alive) fail("an exception left a thread of {}: {}", process.name, error.what());
    }
  });
}

void World::freeze(Process& process, Duration duration) {
  trace("{} freezes for {}", process.name, format_duration(duration));
  count("freezes");
  process.frozen_until = std::max(process.frozen_until, now() + duration);
}

void World::lose_power() {
  trace("the power fails");
  count("power losses");
  ++power_losses;
  for (Process& process : processes) scheduler.kill(process);
  for (Disk::node_type& removed : unsynced_removals) {
    if (random.one_in(3)) disk.insert(std::move(removed));
  }
  unsynced_removals.clear();
  for (auto next = disk.begin(); next != disk.end();) {
    auto& [key, object] = *next;
    if (!object.durable && random.one_in(2)) {
      trace("{} is lost", key);
      next = disk.erase(next);
      continue;
    }
    // Only the files in live/ get their names before their bytes are synced.
    if (key.starts_with("live/") && random.one_in(2)) {
      object.content = std::make_shared<std::string>();
      object.size = 0;
    }
    object.durable = true;
    ++next;
  }
  oracle.power_was_lost();
}

void World::print(std::string_view text) const {
  const Process* process = scheduler.current();
  fmt::print("{:10.4f} {:14} {}\n", to_seconds(now().time_since_epoch()),
             process == nullptr ? "" : process->name, text);
}

}  // namespace stepwell::sim
