#include "transport/mpi/library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <future>

#include "base/error.h"
#include "base/logger.h"
#include "base/machine.h"
#include "base/module_file.h"
#include "base/quiet_thread.h"

namespace stepwell {
namespace {

const MpiApi& load_module(const Launcher& launcher) {
  const auto [path, absence] = find_module_file("libstepwell_mpi.so");
  if (path.empty()) {
    throw make_error(ErrorCode::kUnsupported,
                     "{} started this process, but {} has {}; copy it there, or install MPI's "
                     "development files (libopenmpi-dev) and build stepwell again",
                     launcher.name(), host_name(), absence);
  }
  // Global, since Open MPI's own plug-ins look for its symbols there.
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  if (module == nullptr) {
    throw make_error(ErrorCode::kUnsupported,
                     "cannot load MPI support on {}: {}; install or `module load` the MPI that "
                     "stepwell was built with",
                     host_name(), dlerror());
  }
  const auto module_version =
      reinterpret_cast<decltype(&stepwell_mpi_version)>(dlsym(module, "stepwell_mpi_version"));
  const auto api = reinterpret_cast<decltype(&stepwell_mpi_api)>(dlsym(module, "stepwell_mpi_api"));
  const std::string found = module_version != nullptr ? module_version() : "of an unknown version";
  if (found != version() || api == nullptr) {
    dlclose(module);
    throw make_error(ErrorCode::kUnsupported,
                     "{} on {} belongs to stepwell {}, and this is {}; install the two together",
                     path, host_name(), found, version());
  }
  return *api();
}

// The rest tells where and when the library was built, which may differ from host to host.
std::string short_name(const MpiApi& api) {
  const std::string text = api.library_version().data();
  std::string name = text.substr(0, text.find_first_of(",\n"));
  std::ranges::replace(name, '\t', ' ');
  return name;
}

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

MpiLibrary& MpiLibrary::start(const Launcher& launcher, Duration timeout) {
  // Never destroyed: groups in static objects outlive any point at which it could be.
  static auto* const library = new MpiLibrary(launcher, timeout);
  return *library;
}

MpiLibrary::MpiLibrary(const Launcher& launcher, Duration timeout)
    : api_(load_module(launcher)), name_(short_name(api_)), timeout_(timeout), process_(getpid()) {
  if (api_.state() != MpiApi::State::kNew) return;
  check_launcher_suits(launcher, name_);
  const Watchdog watchdog(
      timeout,
      fmt::format("rank {} on {} has waited {} for MPI to start; check that every rank reaches "
                  "this point, and that the hosts can reach each other",
                  launcher.rank.value_or(0), host_name(), format_duration(timeout)),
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
  if (api_.state() == MpiApi::State::kRunning && api_.allows_this_thread()) api_.finalize();
}

void MpiLibrary::check_usable() const {
  if (api_.state() != MpiApi::State::kRunning) {
    throw invalid("MPI has been finalized; finish all runs before MPI_Finalize");
  }
  if (!api_.allows_this_thread()) {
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
                   name_, host_name(), what, api_.error_text(code).data(), code);
}

void MpiLibrary::free(MpiHandle comm) noexcept {
  if (broken_ || getpid() != process_) return;
  const std::lock_guard lock(mutex_);
  if (api_.state() == MpiApi::State::kRunning && api_.allows_this_thread()) api_.free(comm);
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
