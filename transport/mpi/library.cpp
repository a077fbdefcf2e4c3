#include "transport/mpi/library.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <future>

#include "base/error.h"
#include "base/logger.h"
#include "base/machine.h"
#include "base/quiet_thread.h"

namespace stepwell {
namespace {

// Ends the process unless it is destroyed in time: MPI cannot be called back from a wait.
class Watchdog {
 public:
  Watchdog(Duration limit, std::string message, int status)
      : thread_(start_quiet_thread(
            [done = done_.get_future(), limit, message = std::move(message), status] {
              constexpr Duration kFarOff = std::chrono::hours(24 * 365);
              if (done.wait_for(std::min(limit, kFarOff)) == std::future_status::ready) return;
              Logger().write(LogLevel::kError, message);
              _exit(status);
            })) {}

  ~Watchdog() {
    done_.set_value();
    thread_.join();
  }

 private:
  std::promise<void> done_;
  std::thread thread_;
};

}  // namespace

MpiLibrary& MpiLibrary::start(const MpiModule& module, int rank, Duration timeout) {
  // Never destroyed: groups in static objects outlive any point at which it could be.
  static auto* const library = new MpiLibrary(module, rank, timeout);
  return *library;
}

MpiLibrary::MpiLibrary(const MpiModule& module, int rank, Duration timeout)
    : api_(module.keep()), name_(module.name()), timeout_(timeout), process_(getpid()) {
  if (api_.state() != kMpiNew) return;
  const Watchdog watchdog(
      timeout,
      fmt::format("rank {} on {} has waited {} for MPI to start; check that every rank reaches "
                  "this point, that all hosts have the MPI module, and that they reach each other",
                  rank, host_name(), format_duration(timeout)),
      1);
  if (const int code = api_.initialize(); code != 0) fail("start", code);
  on_exit([](int status, void* self) { static_cast<MpiLibrary*>(self)->finalize_at_exit(status); },
          this);
}

// MPI_Finalize waits for all ranks. A rank that fails skips it, so that the launcher sees its exit
// status at once and ends the others.
void MpiLibrary::finalize_at_exit(int status) {
  const bool clean = status == 0 || status == kExitStopped;
  if (!clean || broken_ || getpid() != process_) return;
  std::fflush(nullptr);
  const Watchdog watchdog(
      timeout_,
      fmt::format("a rank on {} has waited {} for the others to exit, and leaves without them; "
                  "give Group::from_launcher a longer timeout if they have work left",
                  host_name(), format_duration(timeout_)),
      status == 0 ? 1 : status);
  const std::lock_guard lock(mutex_);
  if (api_.state() == kMpiRunning && api_.allows_this_thread() != 0) api_.finalize();
}

void MpiLibrary::check_usable() const {
  if (api_.state() != kMpiRunning) {
    throw invalid("MPI has been finalized; finish all runs before MPI_Finalize");
  }
  if (api_.allows_this_thread() == 0) {
    throw invalid(
        "MPI was started for one thread only, and this is another; start it with MPI_Init_thread "
        "and MPI_THREAD_SERIALIZED, or use runs from that thread");
  }
}

void MpiLibrary::fail(const char* what, int code) {
  broken_ = true;
  throw make_error(ErrorCode::kRankFailed,
                   "{} on {} failed to {}: {} (code {}); look for a rank or a link that is down, "
                   "and start the job again",
                   name_, host_name(), what, api_.error_text(code).text, code);
}

void MpiLibrary::free(MpiHandle comm) noexcept {
  if (broken_ || getpid() != process_) return;
  const std::lock_guard lock(mutex_);
  if (api_.state() == kMpiRunning && api_.allows_this_thread() != 0) api_.free(comm);
}

void MpiLibrary::keep_for_good(std::shared_ptr<void> memory) {
  const std::lock_guard lock(kept_mutex_);
  kept_.push_back(std::move(memory));
}

std::shared_ptr<void> MpiLibrary::right_to_block() {
  const std::lock_guard lock(mutex_);
  if (!right_to_block_.expired()) return nullptr;
  const auto right = std::make_shared<bool>();
  right_to_block_ = right;
  return right;
}

}  // namespace stepwell
