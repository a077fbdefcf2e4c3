#pragma once

#include <functional>
#include <string>

#include "storage/run/log/run_log.h"

namespace stepwell {

struct ClaimRequest {
  entry::Claim claim;  // claim_run fills in `beat_interval`, and `owner` if that is empty
  bool takeover = false;
  bool allow_change = false;

  // Asked only about a process that shares this one's host, boot and pid namespace. If empty, the
  // kernel is asked.
  std::function<bool(const entry::Process&)> has_ended{};

  // For a regroup: the tokens of this job's earlier generations. The claim then waits for nobody,
  // and is refused unless the newest is one of these, so that a zombie cannot fence its successor.
  std::vector<std::string> succeeds{};
};

[[nodiscard]] entry::Process this_process();

// Whether `process` ran on the host of `self`, since its boot and in its pid namespace.
[[nodiscard]] bool is_neighbour(const entry::Process& process, const entry::Process& self);

// Whether such a process is gone or a zombie. False if that cannot be told.
[[nodiscard]] bool process_has_ended(const entry::Process& process);

[[nodiscard]] inline bool is_known_dead(const entry::Process& process, const entry::Process& self) {
  return is_neighbour(process, self) && process_has_ended(process);
}

// Throws kDamaged if the location holds checkpoint folders but no log.
void require_no_orphans(Store& store, RunLog& log, const Env& env);

// "process 4711 on node07, Slurm job 1234".
[[nodiscard]] std::string describe(const entry::Process& process);

// Returns once the job with the token `watched` may be replaced. Throws kNotOwner if it is alive.
void outwait_owner(Store& store, RunLog& log, const Env& env, const ClaimRequest& request,
                   const std::string& watched);

// Probes the store, makes this job the run's owner and returns the claim as logged. A refused job
// logs nothing: kNotOwner names a live owner, kMismatch shows how the identity differs, kDamaged is
// for a broken log or checkpoints with no log, and kNotFound for a requeued job that finds no run.
[[nodiscard]] entry::Claim claim_run(Store& store, RunLog& log, const Env& env,
                                     const ClaimRequest& request);

}  // namespace stepwell
