#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "coordinator/rank.h"

namespace stepwell {

// The Rank that a process's threads share, and their waits on it.
class Mailbox {
 public:
  // `interrupted` is the caller's, and may be empty.
  explicit Mailbox(std::function<bool()> interrupted = {}) : interrupted_(std::move(interrupted)) {}

  // For changes that nobody waits for.
  template <typename Use>
  auto with(Use use) {
    const std::lock_guard lock(mutex_);
    return std::invoke(use, rank_);
  }

  // For another generation, once the last one's control thread is gone.
  void reset() {
    const std::lock_guard lock(mutex_);
    const Progress before = rank_.progress;
    rank_ = {};
    rank_.progress = {.changes = before.changes, .step = before.step};
    round_parts_.reset();
    failed_ = failure_received_ = false;
  }

  // Returns the rank's reply.
  [[nodiscard]] std::optional<ToMaster> deliver(ToRank message) {
    const std::lock_guard lock(mutex_);
    std::optional<ToMaster> reply = rank_.receive(std::move(message));
    failed_ = rank_.ended() && rank_.failure();
    changed_.notify_all();
    return reply;
  }

  // These two hand the parts of a round from the master to rank 0.
  void deliver_round(std::vector<std::string> parts) {
    const std::lock_guard lock(mutex_);
    round_parts_ = std::move(parts);
    changed_.notify_all();
  }
  [[nodiscard]] std::vector<std::string> await_round() {
    return *await([this](Rank& /*rank*/) { return std::exchange(round_parts_, std::nullopt); });
  }

  // Returns the first true result of `take`, or throws the job's failure. The deadline is kept
  // elsewhere: the master has one for everything a rank can wait for, and the rank has one for the
  // master.
  template <typename Take>
  std::invoke_result_t<Take, Rank&> await(Take take) {
    std::invoke_result_t<Take, Rank&> taken{};
    const auto done = [&] {
      if (!failed_) taken = std::invoke(take, rank_);
      return failed_ || taken;
    };
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, kPollInterval, done)) {
      lock.unlock();
      throw_if_interrupted();
      lock.lock();
    }
    lock.unlock();
    throw_if_failed();
    return taken;
  }

  // Whether the job ended within `timeout`.
  bool await_end(Duration timeout) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, timeout, [&] { return rank_.ended(); });
  }

  [[nodiscard]] bool failed() const { return failed_; }
  [[nodiscard]] bool failure_received() const { return failure_received_; }

  // Only once `failed`.
  [[nodiscard]] Error failure() {
    failure_received_ = true;
    return with(
        [](Rank& rank) { return Error(rank.failure()->code, rank.failure()->message, true); });
  }

  void throw_if_failed() {
    if (failed_) throw failure();
  }

  void throw_if_interrupted() const {
    if (interrupted_ && interrupted_()) throw Error(ErrorCode::kInterrupted, "interrupted");
  }

 private:
  static constexpr Duration kPollInterval = std::chrono::milliseconds(50);

  std::function<bool()> interrupted_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Rank rank_;
  std::optional<std::vector<std::string>> round_parts_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> failure_received_ = false;
};

// Tells the master, through the next beat, what the training thread does while this object lives.
class Doing {
 public:
  using Activity = Progress::Activity;

  Doing(Mailbox& mailbox, Activity activity, std::string_view what, Duration limit = {})
      : mailbox_(mailbox), activity_(activity), what_(what), limit_(limit) {
    swap_with_progress(activity == Activity::kMeeting);
  }
  ~Doing() { swap_with_progress(false); }
  Doing(const Doing&) = delete;
  Doing& operator=(const Doing&) = delete;

 private:
  void swap_with_progress(bool meets) {
    mailbox_.with([&](Rank& rank) {
      Progress& progress = rank.progress;
      std::swap(progress.activity, activity_);
      std::swap(progress.what, what_);
      std::swap(progress.limit, limit_);
      ++progress.changes;
      if (meets) ++progress.meetings;
    });
  }

  Mailbox& mailbox_;
  Activity activity_;
  std::string what_;
  Duration limit_;
};

}  // namespace stepwell
