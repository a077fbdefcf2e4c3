#pragma once

#include <stepwell/run.h>

#include <optional>
#include <string>
#include <vector>

#include "base/env.h"
#include "coordinator/messages.h"

// What a rank and whatever started it, `stepwell launch` or another launcher, tell each other.
namespace stepwell {

// Lines on standard error that `stepwell launch` reads and removes; none under other launchers.
class LaunchEvents {
 public:
  explicit LaunchEvents(const RunOptions& options);

  [[nodiscard]] bool under_launch() const { return token_.has_value(); }

  void rank_ready(int rank) const;
  void started(std::int64_t step) const;
  void published(std::int64_t step) const;
  void stop_asked() const;
  void elastic() const;
  void failed(const Problem& problem, const std::vector<std::string>& hosts) const;
  void finished(Outcome outcome) const;

 private:
  void write(const std::string& json) const;

  std::optional<std::string> token_;
  std::string run_;  // tells the runs of one job apart
};

// RunOptions::stop_signals, and the one that `stepwell launch` sends.
[[nodiscard]] std::vector<int> all_stop_signals(const RunOptions& options);

// From now until the job should have stopped, by its own limit or Slurm's.
[[nodiscard]] std::optional<Duration> time_limit(const RunOptions& options, const Env& env,
                                                 Duration job_age = {});

// What one rank can tell of earlier starts of its command. The job goes by the most that any knows.
enum class Restart { kNone, kRestarted, kRestartedAfterRun };
constexpr Restart wire_last(Restart /*any*/) { return Restart::kRestartedAfterRun; }
[[nodiscard]] Restart restart_of(const std::string& run_url);

// Lets the workers that torchrun starts after this one know that the run exists.
void note_run_for_restarts(const std::string& run_url);

// Kubernetes starts a failed command again, and does not tell it so.
[[nodiscard]] bool in_kubernetes();

// Whether a folder would go with this container.
[[nodiscard]] bool is_container_storage(const std::string& path);

}  // namespace stepwell
