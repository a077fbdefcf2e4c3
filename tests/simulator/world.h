#pragma once

#include <fmt/core.h>

#include <deque>
#include <optional>

#include "tests/simulator/oracle.h"
#include "tests/simulator/random.h"
#include "tests/simulator/totals.h"

namespace stepwell::sim {

// The cluster that a seed draws. Many seeds leave a kind of fault out, which lets the others reach
// states that they would not in a storm of everything.
struct Climate {
  bool local = true;  // a file system, not a bucket
  Duration unit{0};   // all other times are multiples of this
  Duration absence_lag{0};
  Duration purge_age{0};  // older log entries are deleted; 0 for never
  std::int64_t steps = 0;
  bool elastic = false;
  Instant calm_at;  // no fault begins later

  // One in so many calls of the store; 0 for never.
  int crashes = 0;
  int power_losses = 0;
  int failed_writes = 0;
  int failed_reads = 0;
  int stalls = 0;
  int freezes = 0;

  explicit Climate(Random& random);
};

// All that one history's processes share.
class World {
 public:
  World(std::uint64_t seed, Scheduler& events, Totals& totals, bool tracing);
  ~World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  // For the stand-ins of the product's threads, whose constructors cannot be handed a world.
  [[nodiscard]] static World& current();

  [[nodiscard]] Instant now() const { return scheduler.now(); }
  [[nodiscard]] Duration units(int count) const { return count * climate.unit; }
  [[nodiscard]] bool calm() const { return calm_ || now() >= climate.calm_at; }
  void end_faults() { calm_ = true; }
  [[nodiscard]] bool strikes(int one_in) { return !calm() && random.one_in(one_in); }

  // Some are shorter than every timeout, and some longer than all.
  [[nodiscard]] Duration long_time() { return random.up_to(units(random.pick({4, 15, 45}))); }

  Process& start_process(std::string name, int host);

  // With a clock that agrees with no other.
  [[nodiscard]] Env env_for(const Process& process);

  // Runs `body` in a thread. Only the process's death may make it throw.
  void spawn(Process& process, std::function<void()> body);

  void freeze(Process& process, Duration duration);
  void lose_power();

  void count(std::string_view what) { totals_.add(what); }

  template <typename... Args>
  void trace(fmt::format_string<Args...> format, Args&&... args) const {
    if (tracing_) print(fmt::format(format, std::forward<Args>(args)...));
  }

  // The first one ends the history.
  template <typename... Args>
  void fail(fmt::format_string<Args...> format, Args&&... args) {
    if (violation) return;
    violation = fmt::format(format, std::forward<Args>(args)...);
    trace("VIOLATION: {}", *violation);
  }

  Scheduler& scheduler;
  Random random;
  const Climate climate;
  std::deque<Process> processes;
  Disk disk;
  std::vector<Disk::node_type> unsynced_removals;
  Instant disk_full_until;
  int power_losses = 0;
  Oracle oracle{*this, disk};
  std::optional<std::string> violation;

 private:
  void print(std::string_view text) const;

  Totals& totals_;
  bool tracing_;
  bool calm_ = false;
};

}  // namespace stepwell::sim
