#include "storage/run/reading/pin_keeper.h"

#include "base/error.h"
#include "storage/run/retention/pin.h"

namespace stepwell {

PinKeeper::PinKeeper(std::shared_ptr<Store> store, Logger log, Duration interval)
    : store_(std::move(store)),
      log_(std::move(log)),
      interval_(interval),
      thread_([this] { run(); }) {}

PinKeeper::~PinKeeper() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void PinKeeper::hold(const std::string& token) {
  const std::lock_guard lock(mutex_);
  tokens_.insert(token);
}

void PinKeeper::drop(const std::string& token) {
  std::unique_lock lock(mutex_);
  tokens_.erase(token);
  changed_.wait(lock, [&] { return writing_ != token; });
}

void PinKeeper::run() {
  std::uint64_t counter = 0;
  bool failing = false;
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, interval_, [&] { return stopping_; })) {
    ++counter;
    for (const std::string& token : std::set(tokens_)) {
      if (!tokens_.contains(token)) continue;
      writing_ = token;
      lock.unlock();
      try {
        beat_pin(*store_, token, counter);
        failing = false;
      } catch (...) {
        if (!std::exchange(failing, true)) {
          log_.warn("cannot renew a pin, so its checkpoint may be retired while in use: {}",
                    current_error().what());
        }
      }
      lock.lock();
      writing_.clear();
      changed_.notify_all();
    }
  }
}

}  // namespace stepwell
