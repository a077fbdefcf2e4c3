#include "transport/meeting/start.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "base/error.h"
#include "base/logger.h"
#include "base/machine.h"
#include "base/text.h"
#include "transport/elastic_group.h"
#include "transport/launch_calls.h"
#include "transport/meeting/meeting_points.h"
#include "transport/mpi/module.h"
#include "transport/mpi/world.h"

namespace stepwell {
namespace {

// Throws kUnsupported, saying why, if there is none.
MpiModule module_for(const Launcher& launcher) {
  if (launcher.protocol == Launcher::Protocol::kNone) {
    throw make_error(ErrorCode::kUnsupported, "{} offers MPI nothing to start with", launcher.name);
  }
  MpiModule module = MpiModule::find();
  if (module.suits(launcher.protocol)) return module;
  const bool pmix = launcher.protocol == Launcher::Protocol::kPmix;
  throw make_error(ErrorCode::kUnsupported,
                   "the MPI module is for {}, which does not work with {}{}", module.family(),
                   launcher.name,
                   launcher.name != "srun" ? ""
                   : pmix                  ? " --mpi=pmix"
                                           : " --mpi=pmi2");
}

Meeting meeting_for(const Launcher& launcher, const std::string& why_no_mpi) {
  if (!launcher.size || launcher.rank >= *launcher.size) {
    throw invalid(
        "{} started this process as rank {}, but only MPI could tell of how many, and {}; run "
        "`stepwell build-mpi` with that launcher's own mpicc",
        launcher.name, launcher.rank, why_no_mpi);
  }
  Meeting meeting{launcher.rank, *launcher.size, launcher.one_host, {}};
  if (meeting.size == 1) return meeting;
  meeting.point = meeting_point_for(launcher);
  if (launcher.protocol != Launcher::Protocol::kNone) {
    meeting.point.advice +=
        fmt::format(". Ranks that have MPI wait elsewhere; here {}", why_no_mpi);
  }
  return meeting;
}

// A launcher takes status 75 for a failure and kills the other ranks, which may have last words.
// So they leave together, as MPI_Finalize has them do.
class Farewell {
 public:
  Farewell(std::shared_ptr<Links> links, Duration timeout)
      : links_(std::move(links)), timeout_(timeout) {
    on_exit([](int status, void* self) { static_cast<Farewell*>(self)->leave(status); }, this);
  }

 private:
  void leave(int status) try {
    if (status != kExitStopped || getpid() != process_ || *links_->job_failed) return;
    std::fflush(nullptr);
    (void)links_->all_gather("", [&, start = std::chrono::steady_clock::now()] {
      if (std::chrono::steady_clock::now() - start < timeout_) return;
      throw make_error(ErrorCode::kTimeout, "rank {} ({}) has waited {} for {} to exit",
                       links_->rank, host_name(), format_duration(timeout_),
                       format_ranks(links_->awaited()));
    });
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kTimeout) Logger().warn("{}, and leaves", error.what());
  }

  const std::shared_ptr<Links> links_;
  const Duration timeout_;
  const pid_t process_ = getpid();
};

Group join_ranks(const Launcher& launcher, Duration timeout, const Poll& poll) {
  std::string why_no_mpi;
  try {
    return Group(open_mpi_world(module_for(launcher), launcher, host_identity(), timeout));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnsupported) throw;
    why_no_mpi = error.what();
  }
  Meeting meeting = meeting_for(launcher, why_no_mpi);
  if (meeting.size == 1) return Group::alone();
  if (launcher.rank == 0 && launcher.protocol != Launcher::Protocol::kNone) {
    Logger().info("the ranks use stepwell's own links in place of MPI: {}{}", why_no_mpi,
                  environment_variable("STEPWELL_MPI") == "off"
                      ? ""
                      : ". `stepwell build-mpi` builds a module for this site's MPI");
  }
  meeting.timeout = timeout;
  meeting.poll = poll;
  const Met met = meet_ranks(meeting);
  [[maybe_unused]] static const auto* const farewell =
      new Farewell(met.links->duplicate(), timeout);
  return Group(met.ranks);
}

}  // namespace

Group launched_group(Duration timeout, const Poll& poll) {
  if (timeout <= Duration::zero()) {
    throw invalid("the time allowed for ranks to start must be above zero");
  }
  if (auto member = ElasticGroup::of_this_process()) return Group(std::move(member));
  stand_by();
  const std::optional<Launcher> launcher = find_launcher(environment_variable);
  if (!launcher) {
    if (const auto missing = describe_missing_variable(environment_variable)) {
      static std::once_flag once;
      std::call_once(once, [&] { Logger().warn("{}", *missing); });
    }
    return Group::alone();
  }
  // Only the first call waits for the other ranks. Like MPI itself, the group lasts until exit.
  static const Group* const world = new Group(join_ranks(*launcher, timeout, poll));
  return *world;
}

StartDescription describe_start() {
  StartDescription start{find_launcher(environment_variable)};
  try {
    start.mpi = MpiModule::find().name();
    if (start.launcher) (void)module_for(*start.launcher);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnsupported) throw;
    start.why_no_mpi = error.what();
  }
  if (!start.launcher) return start;
  start.meeting = start.why_no_mpi.empty()
                      ? "through MPI"
                      : meeting_for(*start.launcher, start.why_no_mpi).point.place;
  return start;
}

}  // namespace stepwell
