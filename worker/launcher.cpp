#include "worker/launcher.h"

#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <fstream>

#include "base/hash.h"
#include "base/json.h"
#include "base/machine.h"
#include "base/text.h"

namespace stepwell {
namespace {

std::int64_t number_in(const char* variable) {
  return parse_integer(environment_variable(variable).value_or("")).value_or(0);
}

// torchrun counts restarts on each node alone, and not those for a change of nodes. But an agent
// has one folder for all its workers, FOLDER/attempt_N/LOCAL_RANK/error.json, for as long as it
// lives.
std::optional<std::filesystem::path> note_in_agents_folder(const std::string& run_url) {
  const std::filesystem::path file = environment_variable("TORCHELASTIC_ERROR_FILE").value_or("");
  const std::filesystem::path attempt = file.parent_path().parent_path();
  if (!attempt.filename().string().starts_with("attempt_")) return std::nullopt;
  return attempt.parent_path() / fmt::format("stepwell-{}-{}",
                                             file.parent_path().filename().string(),
                                             hash_text(run_url).hex());
}

}  // namespace

LaunchEvents::LaunchEvents(const RunOptions& options)
    : token_(environment_variable("STEPWELL_LAUNCH_TOKEN")),
      run_(hash_text(options.location).hex()) {}

void LaunchEvents::write(const std::string& json) const {
  if (token_) std::fputs(fmt::format("@stepwell {} {}\n", *token_, json).c_str(), stderr);
}

void LaunchEvents::rank_ready(int rank) const {
  write(dump_json({{"event", "rank"}, {"rank", rank}, {"host", host_name()}, {"pid", getpid()}}));
}

void LaunchEvents::started(std::int64_t step) const {
  write(dump_json({{"event", "started"}, {"run", run_}, {"step", step}}));
}

void LaunchEvents::published(std::int64_t step) const {
  write(dump_json({{"event", "published"}, {"run", run_}, {"step", step}}));
}

void LaunchEvents::stop_asked() const { write(dump_json({{"event", "stop_asked"}})); }

void LaunchEvents::elastic() const { write(dump_json({{"event", "elastic"}})); }

void LaunchEvents::failed(const Problem& problem, const std::vector<std::string>& hosts) const {
  write(dump_json({{"event", "failed"},
                   // No other run can start on a group that has lost a rank.
                   {"may_go_on", problem.code != ErrorCode::kRankFailed},
                   {"status", exit_status(problem.code)},
                   {"ranks", problem.culprits},
                   {"hosts", hosts},
                   {"message", problem.message}}));
}

void LaunchEvents::finished(Outcome outcome) const {
  write(dump_json({{"event", "finished"},
                   {"may_go_on", true},
                   {"outcome", outcome == Outcome::kStopped ? "stopped" : "completed"}}));
}

std::vector<int> all_stop_signals(const RunOptions& options) {
  std::vector<int> signals = options.stop_signals;
  if (const auto name = environment_variable("STEPWELL_STOP_SIGNAL")) {
    signals.push_back(parse_signal(*name));
  }
  // StopSignals reports the first that has arrived, and TERM says more than a warning before it.
  std::ranges::stable_partition(signals, [](int signal) { return signal == SIGTERM; });
  return signals;
}

std::optional<Duration> time_limit(const RunOptions& options, const Env& env, Duration job_age) {
  constexpr Duration kSlurmMargin = std::chrono::seconds(60);
  constexpr std::int64_t kYear = 365 * 86400;  // what Slurm reports for a job with no limit
  std::optional<Duration> limit;
  if (options.max_time > Duration::zero()) limit = options.max_time - job_age;

  const std::int64_t end = number_in("SLURM_JOB_END_TIME");
  const std::int64_t seconds_left = end - (env.clock->unix_ms() / 1000);
  if (end <= 0 || seconds_left >= kYear) return limit;
  if (seconds_left <= 0) {
    env.log.warn("ignoring SLURM_JOB_END_TIME, which is in the past by the clock of {}",
                 host_name());
    return limit;
  }
  const Duration left = std::chrono::seconds(seconds_left);
  return std::min(limit.value_or(Duration::max()), left - std::min(kSlurmMargin, left / 4));
}

Restart restart_of(const std::string& run_url) {
  if (number_in("STEPWELL_EXPECT_RUN") > 0) return Restart::kRestartedAfterRun;
  const bool by_torchrun = number_in("TORCHELASTIC_RESTART_COUNT") > 0;
  if (const auto note = note_in_agents_folder(run_url)) {
    pid_t worker = 0;
    if (std::ifstream(*note) >> worker && worker != getpid()) return Restart::kRestartedAfterRun;
  } else if (by_torchrun) {
    return Restart::kRestartedAfterRun;
  }
  const bool counted = by_torchrun || number_in("STEPWELL_RESTART_COUNT") > 0 ||
                       number_in("SLURM_RESTART_COUNT") > 0;
  return counted ? Restart::kRestarted : Restart::kNone;
}

void note_run_for_restarts(const std::string& run_url) {
  if (const auto note = note_in_agents_folder(run_url)) std::ofstream(*note) << getpid();
}

bool in_kubernetes() { return environment_variable("KUBERNETES_SERVICE_HOST").has_value(); }

bool is_container_storage(const std::string& path) {
  struct statfs system{};
  return statfs(path.c_str(), &system) == 0 && system.f_type == OVERLAYFS_SUPER_MAGIC;
}

}  // namespace stepwell
