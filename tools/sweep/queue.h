#pragma once

#include <stepwell/text.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

#include "tools/sweep/messages.h"

namespace stepwell::sweep {

// Passes values from any threads to any others.
template <typename Value>
class Queue {
 public:
  void push(Value value) {
    const std::lock_guard lock(mutex_);
    values_.push_back(std::move(value));
    changed_.notify_one();
  }

  // Nothing if none has come within `limit`.
  [[nodiscard]] std::optional<Value> pop(Duration limit) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, limit, [&] { return !values_.empty(); })) return std::nullopt;
    Value value = std::move(values_.front());
    values_.pop_front();
    return value;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Value> values_;
};

struct SweepLetter {
  int rank = 0;  // the sender
  SweepMessage message;
};

using SweepInbox = Queue<SweepLetter>;

}  // namespace stepwell::sweep
