#include "base/parallel.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "base/error.h"

namespace stepwell {
namespace {

constexpr Duration kPollInterval = std::chrono::milliseconds(20);

// The clock of a team of threads. Only the thread that started them asks the caller's clock about
// interruptions: a host language may be able to answer on that thread alone.
class Team final : public Clock {
 public:
  explicit Team(const Clock& clock) : clock_(clock) {}

  [[nodiscard]] Instant now() const override { return clock_.now(); }
  [[nodiscard]] std::int64_t unix_ms() const override { return clock_.unix_ms(); }

  void sleep(Duration duration) const override {
    std::unique_lock lock(mutex_);
    if (changed_.wait_for(lock, duration, [&] { return failure_ != nullptr; })) {
      throw Error(ErrorCode::kInterrupted, "interrupted");
    }
  }

  void fail() {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
    changed_.notify_all();
  }

  void finish_one() {
    const std::scoped_lock lock(mutex_);
    ++finished_;
    changed_.notify_all();
  }

  void supervise(std::size_t members) {
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, kPollInterval, [&] { return finished_ == members; })) {
      lock.unlock();
      clock_.sleep(Duration::zero());
      lock.lock();
    }
  }

  void throw_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  const Clock& clock_;
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::exception_ptr failure_;
  std::size_t finished_ = 0;
};

}  // namespace

void run_in_parallel(const Clock& clock, std::uint64_t count, std::uint64_t threads,
                     const std::function<void(std::uint64_t, const Clock&)>& task) {
  if (count == 1) {
    task(0, clock);
    return;
  }
  Team team(clock);
  std::atomic<std::uint64_t> next = 0;
  const auto work = [&] {
    try {
      for (std::uint64_t index = next++; index < count; index = next++) {
        team.sleep(Duration::zero());
        task(index, team);
      }
    } catch (...) {
      team.fail();
    }
    team.finish_one();
  };
  std::vector<std::jthread> members;
  try {
    while (members.size() < std::min(count, threads)) members.emplace_back(work);
    team.supervise(members.size());
  } catch (...) {
    team.fail();
  }
  members.clear();
  team.throw_failure();
}

}  // namespace stepwell
