// The product's two kinds of thread and its view of the kernel, in the simulated world. The linker
// takes these in place of the real ones, so the code that uses them runs unchanged.
#include <deque>

#include "storage/run/ownership/claim.h"
#include "storage/run/reading/pin_keeper.h"
#include "storage/run/retention/pin.h"
#include "tests/simulator/world.h"
#include "worker/task_thread.h"

namespace stepwell {

using sim::World;

struct TaskThread::Queue {
  World& world = World::current();
  sim::Process& process = *world.scheduler.current();
  std::deque<std::function<void()>> tasks;
  std::function<void()> idle_task;
  Duration idle_interval{0};
  std::uint64_t posts = 0;
  bool busy = false;

  void post(std::function<void()> task) {
    ++posts;
    tasks.push_back(std::move(task));
    if (!std::exchange(busy, true)) world.spawn(process, [this] { serve(); });
  }

  void serve() {
    for (; !tasks.empty() && process.alive; tasks.pop_front()) tasks.front()();
    busy = false;
    if (!idle_task) return;
    world.scheduler.after(idle_interval, &process, [this, seen = posts] {
      if (posts == seen) post(idle_task);
    });
  }
};

// Jobs keep their threads until no event is left.
TaskThread::TaskThread() : queue_(std::make_shared<Queue>()) {}
TaskThread::~TaskThread() = default;

void TaskThread::post(std::function<void()> task) { queue_->post(std::move(task)); }

void TaskThread::when_idle(Duration interval, std::function<void()> task) {
  queue_->idle_interval = interval;
  queue_->idle_task = task;
  queue_->post(std::move(task));
}

PinKeeper::PinKeeper(std::shared_ptr<Store> store, Logger log, Duration interval)
    : store_(std::move(store)), log_(std::move(log)), interval_(interval) {
  World& world = World::current();
  world.spawn(*world.scheduler.current(), [this] { run(); });
}

// `run` answers by clearing the flag.
PinKeeper::~PinKeeper() {
  stopping_ = true;
  while (stopping_) World::current().scheduler.pause(interval_);
}

void PinKeeper::hold(const std::string& token) { tokens_.insert(token); }

void PinKeeper::drop(const std::string& token) {
  tokens_.erase(token);
  while (writing_ == token) World::current().scheduler.pause(interval_ / 8);
}

void PinKeeper::run() {
  sim::Scheduler& scheduler = World::current().scheduler;
  for (std::uint64_t counter = 1; scheduler.pause(interval_), !stopping_; ++counter) {
    for (const std::string& token : std::set(tokens_)) {
      if (!tokens_.contains(token) || !scheduler.current()->alive) continue;
      writing_ = token;
      try {
        beat_pin(*store_, token, counter);
      } catch (const Error& error) {
        log_.warn("cannot renew a pin: {}", error.what());
      }
      writing_.clear();
    }
  }
  stopping_ = false;
}

entry::Process this_process() {
  const sim::Process& process = *World::current().scheduler.current();
  return {.host = fmt::format("host{}", process.host), .pid = process.id};
}

bool is_neighbour(const entry::Process& process, const entry::Process& self) {
  return process.host == self.host;
}

bool process_has_ended(const entry::Process& process) {
  return !World::current().processes.at(static_cast<std::size_t>(process.pid - 1)).alive;
}

std::string describe(const entry::Process& process) { return process.str(); }

}  // namespace stepwell
