// What the kernel and Slurm say about processes.
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <limits>
#include <sstream>

#include "base/machine.h"
#include "base/text.h"
#include "storage/run/ownership/claim.h"

namespace stepwell {
namespace {

struct ProcessStat {
  char state = '?';
  std::int64_t start_ticks = 0;
};

std::string link_target(const char* path) {
  std::error_code unreadable;
  return std::filesystem::read_symlink(path, unreadable).string();
}

std::optional<ProcessStat> read_stat(const std::string& pid) {
  std::string line;
  std::getline(std::ifstream("/proc/" + pid + "/stat"), line, '\0');

  // The second field is the program's name in parentheses, which can hold anything.
  const std::size_t name_end = line.rfind(')');
  if (name_end == std::string::npos) return std::nullopt;
  std::istringstream fields(line.substr(name_end + 1));
  constexpr int kStartTimeField = 22;
  ProcessStat stat;
  fields >> stat.state;
  std::string skipped;
  for (int field = 4; field < kStartTimeField; ++field) fields >> skipped;
  if (!(fields >> stat.start_ticks)) return std::nullopt;
  return stat;
}

}  // namespace

entry::Process this_process() {
  entry::Process process;
  process.host = host_name();
  std::ifstream("/proc/sys/kernel/random/boot_id") >> process.boot_id;
  process.pid_namespace = link_target("/proc/self/ns/pid");
  process.pid = getpid();
  if (const auto stat = read_stat("self")) process.start_ticks = stat->start_ticks;
  process.slurm_cluster = environment_variable("SLURM_CLUSTER_NAME").value_or("");
  process.slurm_job = environment_variable("SLURM_JOB_ID").value_or("");
  const auto restarts = parse_integer(environment_variable("SLURM_RESTART_COUNT").value_or(""));
  if (restarts && *restarts > 0 && *restarts <= std::numeric_limits<int>::max()) {
    process.slurm_restarts = static_cast<int>(*restarts);
  }
  return process;
}

bool is_neighbour(const entry::Process& process, const entry::Process& self) {
  return !self.boot_id.empty() && !self.pid_namespace.empty() && process.host == self.host &&
         process.boot_id == self.boot_id && process.pid_namespace == self.pid_namespace;
}

bool process_has_ended(const entry::Process& process) {
  if (process.pid <= 0 || process.pid > std::numeric_limits<pid_t>::max()) return false;

  // Signal 0 is never delivered. Unlike /proc, it also knows of other users' hidden processes.
  if (kill(static_cast<pid_t>(process.pid), 0) != 0 && errno == ESRCH) return true;
  const bool own_namespace = link_target("/proc/self") == std::to_string(getpid());
  const auto stat = own_namespace ? read_stat(std::to_string(process.pid)) : std::nullopt;
  if (!stat) return false;
  const bool pid_reused = process.start_ticks != 0 && stat->start_ticks != process.start_ticks;
  return stat->state == 'Z' || stat->state == 'X' || pid_reused;
}

std::string describe(const entry::Process& process) { return process.str(); }

}  // namespace stepwell
