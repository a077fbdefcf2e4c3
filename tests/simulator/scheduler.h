#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/env.h"

namespace stepwell::sim {

class Fiber;

inline constexpr int kHosts = 3;

struct Process {
  int id = 0;
  int host = 0;
  std::string name;
  bool alive = true;
  bool may_write = true;
  Instant frozen_until{};
  Instant cut_until{};  // from ranks on other hosts
  std::function<void()> on_death{};
  std::vector<Fiber*> waiters{};
};

// Simulated time, and the threads and timers of all simulated processes. A frozen process's events
// wait. A dead one's timers are dropped, and its threads unwind with kInterrupted.
class Scheduler {
 public:
  Scheduler();
  ~Scheduler();
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  [[nodiscard]] Instant now() const { return now_; }
  [[nodiscard]] std::uint64_t events() const { return order_; }

  // Whose code is running; null for the world's own.
  [[nodiscard]] Process* current() const { return current_; }

  // `action` cannot wait. `process` may be null.
  void after(Duration delay, Process* process, std::function<void()> action);

  // Starts a thread. `body` must not throw.
  void spawn(Process& process, std::function<void()> body);

  // For threads. All but `pause` throw once the process is dead.
  void pause(Duration duration);
  void sleep(Duration duration);
  void throw_if_dead() const;

  // Looks at `ready` again after each `notify`.
  template <typename Ready>
  void await(const Ready& ready) {
    for (throw_if_dead(); !ready(); throw_if_dead()) park();
  }
  void notify(Process& process);

  void kill(Process& process);

  // False if there is no event left.
  bool run_next();

  // Back to the beginning of time, once there is no event left. The stacks are kept.
  void reset();

 private:
  struct Event {
    Instant at;
    std::uint64_t order = 0;
    Process* process = nullptr;
    Fiber* fiber = nullptr;
    std::size_t action = 0;  // if there is no fiber

    bool operator<(const Event& other) const {
      return at != other.at ? at > other.at : order > other.order;
    }
  };

  void push(Event event);
  void park();

  Instant now_;
  std::uint64_t order_ = 0;
  std::vector<Event> heap_;
  std::vector<std::function<void()>> actions_;
  std::vector<std::size_t> free_actions_;
  std::vector<std::unique_ptr<Fiber>> fibers_;
  std::vector<Fiber*> idle_fibers_;
  Process* current_ = nullptr;
  Fiber* running_ = nullptr;
};

}  // namespace stepwell::sim
