#pragma once

#include <sys/eventfd.h>

#include <functional>
#include <mutex>
#include <system_error>
#include <vector>

#include "base/descriptor.h"

namespace stepwell::launch {

// Hands work from the control thread to a main thread that waits in poll.
class Mailbox {
 public:
  Mailbox() : bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (!bell_) throw std::system_error(errno, std::generic_category(), "cannot make an eventfd");
  }

  void post(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    eventfd_write(bell_.get(), 1);
  }

  // Can be read while tasks wait.
  [[nodiscard]] int descriptor() const { return bell_.get(); }

  void run_tasks() {
    std::vector<std::function<void()>> tasks;
    {
      const std::lock_guard lock(mutex_);
      eventfd_t rings = 0;
      eventfd_read(bell_.get(), &rings);
      tasks.swap(tasks_);
    }
    for (const auto& task : tasks) task();
  }

 private:
  Descriptor bell_;
  std::mutex mutex_;
  std::vector<std::function<void()>> tasks_;
};

}  // namespace stepwell::launch
