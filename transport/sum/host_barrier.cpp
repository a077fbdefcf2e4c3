#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <ctime>

#include "base/patience.h"
#include "transport/sum/host_layout.h"

namespace stepwell {
namespace {

// Looks at the round between two looks at the clock.
constexpr int kGlances = 64;

}  // namespace

// std::atomic's own waiting has no timeout, and does not work between processes.
void HostBarrier::arrive_and_wait(int ranks, bool crowded, const Poll& poll) {
  const std::atomic_ref arrived(arrived_);
  const std::atomic_ref round(round_);
  const std::atomic_ref sleepers(sleepers_);

  const std::uint32_t this_round = round.load();
  if (++arrived == static_cast<std::uint32_t>(ranks)) {
    arrived.store(0, std::memory_order_relaxed);
    ++round;
    if (sleepers.load() > 0) syscall(SYS_futex, &round_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    return;
  }

  const Patience patience(crowded);
  while (true) {
    for (int i = 0; i < kGlances; ++i) {
      if (round.load() != this_round) return;
    }
    if (poll) poll();
    if (const Duration nap = patience.pause(); nap > Duration::zero()) {
      const timespec timeout{0, nap.count()};
      ++sleepers;
      syscall(SYS_futex, &round_, FUTEX_WAIT, this_round, &timeout, nullptr, 0);
      --sleepers;
    }
  }
}

}  // namespace stepwell
