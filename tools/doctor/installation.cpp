#include <cstdlib>

#include "base/error.h"
#include "tools/doctor/doctor.h"
#include "tools/doctor/gpu_checks.h"
#include "tools/doctor/host_checks.h"

namespace stepwell {

std::optional<Checkup> diagnose_installation(const DoctorOptions& options) {
  const Interruption interruption(options.interrupted);
  Findings own;
  const Group group = check_start(RankChecks::kPatience, interruption, own);
  // `launch` would take the test's checkpoints for progress, and restart a failed doctor for ever.
  unsetenv("STEPWELL_LAUNCH_TOKEN");

  std::optional<RankChecks> ranks;
  if (group.size() > 1) {
    ranks.emplace(group, Env::system({}, [&] { return interruption.requested(); }), interruption);
  }
  try {
    GpuChecks gpu(interruption, own);
    gpu.check_alone(group, options.size);
    check_limits(gpu.has_gpu(), own);
    if (!ranks) {
      check_network(group, own);
      return std::move(own.diagnosis);
    }
    Findings all;
    ranks->check_software(all);
    ranks->check_allreduce(all);
    check_network(group, own);
    gpu.check_together(group, *ranks);
    ranks->merge(own, all);
    return group.rank() == 0 ? std::optional(std::move(all.diagnosis)) : std::nullopt;
  } catch (...) {
    if (ranks) ranks->abandon();
    throw;
  }
}

}  // namespace stepwell
