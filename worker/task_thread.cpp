#include "worker/task_thread.h"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <mutex>

#include "base/quiet_thread.h"

namespace stepwell {

struct TaskThread::Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> tasks;
  std::function<void()> idle_task;
  Duration idle_interval = std::chrono::hours(1);
  bool closing = false;
  bool closed = false;

  void serve() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait_for(lock, idle_interval, [&] { return closing || !tasks.empty(); });
      if (closing) break;
      std::function<void()> task = tasks.empty() ? idle_task : std::move(tasks.front());
      if (!tasks.empty()) tasks.pop_front();
      lock.unlock();
      if (task) task();
      task = nullptr;
      lock.lock();
    }
    closed = true;
    changed.notify_all();
  }
};

TaskThread::TaskThread() : queue_(std::make_shared<Queue>()) {
  thread_ = start_quiet_thread([queue = queue_] {
    // A batch thread gets its fair share, but waking it does not push training off its core.
    const sched_param priority{};
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &priority);
    queue->serve();
  });
}

TaskThread::~TaskThread() {
  constexpr Duration kGrace = std::chrono::seconds(2);
  std::unique_lock lock(queue_->mutex);
  queue_->closing = true;
  queue_->changed.notify_all();
  const bool closed = queue_->changed.wait_for(lock, kGrace, [&] { return queue_->closed; });
  lock.unlock();
  if (closed) {
    thread_.join();
  } else {
    thread_.detach();
  }
}

void TaskThread::post(std::function<void()> task) {
  const std::lock_guard lock(queue_->mutex);
  queue_->tasks.push_back(std::move(task));
  queue_->changed.notify_all();
}

void TaskThread::when_idle(Duration interval, std::function<void()> task) {
  const std::lock_guard lock(queue_->mutex);
  queue_->idle_interval = interval;
  queue_->idle_task = task;
  queue_->tasks.push_back(std::move(task));
  queue_->changed.notify_all();
}

}  // namespace stepwell
