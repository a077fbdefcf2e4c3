#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <filesystem>

#include "base/error.h"
#include "base/machine.h"
#include "base/words.h"
#include "tools/doctor/host_checks.h"
#include "worker/memory/buffer.h"

namespace stepwell {
namespace {

// Rank 0 may take three files for each rank, and leaves 1,024 to the program.
constexpr rlim_t kEnoughFiles = 4096;

// Containers get 64 MiB unless they ask for more.
constexpr std::uint64_t kEnoughSharedMemory = 256 * kMiB;

rlimit limit_on(decltype(RLIMIT_AS) resource) {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(resource, &limit);
  return limit;
}

bool has_rdma() {
  std::error_code absent;
  return !std::filesystem::is_empty("/sys/class/infiniband", absent) && !absent;
}

}  // namespace

void check_limits(bool has_gpu, Findings& findings) {
  std::vector<std::string> problems;
  const auto want_unlimited = [&](auto resource, char flag, const char* consequence) {
    const rlim_t bytes = limit_on(resource).rlim_cur;
    if (bytes == RLIM_INFINITY) return;
    problems.push_back(fmt::format("`ulimit -{}` is {}, {}; set it to unlimited", flag,
                                   format_bytes(bytes), consequence));
  };
  want_unlimited(RLIMIT_FSIZE, 'f', "so no larger shard can be saved");
  if (has_gpu) want_unlimited(RLIMIT_AS, 'v', "and CUDA reserves far more addresses than it uses");
  if (has_rdma()) want_unlimited(RLIMIT_MEMLOCK, 'l', "and InfiniBand and RoCE lock their buffers");

  const rlim_t files = limit_on(RLIMIT_NOFILE).rlim_max;
  if (files < kEnoughFiles) {
    problems.push_back(fmt::format(
        "`ulimit -Hn` is {}, and rank 0 needs connections to every rank; have it raised to {} or "
        "more",
        files, kEnoughFiles));
  }
  if (struct statvfs shared{}; has_gpu && statvfs("/dev/shm", &shared) == 0 &&
                               shared.f_blocks > 0 &&
                               shared.f_bavail * shared.f_frsize < kEnoughSharedMemory) {
    problems.push_back(fmt::format(
        "/dev/shm has {} free, and NCCL and data loaders need more; in a container, raise "
        "--shm-size",
        format_bytes(shared.f_bavail * shared.f_frsize)));
  }
  const int processors = usable_processors();
  if (processors == 1 && sysconf(_SC_NPROCESSORS_ONLN) > 1) {
    problems.emplace_back(
        "this process is bound to one processor, which saves must share with training; give mpirun "
        "--bind-to none, or srun --cpus-per-task");
  }
  if (!problems.empty()) {
    return findings.add("limits", Findings::Outcome::kWarning, join(problems, ". Also, "));
  }
  findings.add("limits", Findings::Outcome::kOk,
               fmt::format("{}, {} of memory and {} open files", count_of(processors, "processor"),
                           format_bytes(memory::available_memory()), files));
}

}  // namespace stepwell
