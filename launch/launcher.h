#pragma once

#include <map>
#include <string>
#include <vector>

#include "launch/child.h"
#include "launch/restart_policy.h"

namespace stepwell::launch {

using Variables = std::map<std::string, std::string>;

// Whether this process runs inside a scheduler's job, whose hosts mpirun takes if it is given none.
[[nodiscard]] bool in_allocation();

// Writes the command line that starts the ranks. The user's options and environment win over ours.
struct Launcher {
  // kMpirun is Open MPI's. kHydra is the mpirun of MPICH, Intel MPI and MVAPICH. kLocal is our own.
  enum class Kind { kMpirun, kSrun, kHydra, kLocal };

  Kind kind = Kind::kMpirun;
  std::vector<std::string> options{};  // the user's own
  std::vector<std::string> command{};
  bool as_root = false;
  int cores = 1;                  // that this process may use
  bool spans_components = false;  // of a heterogeneous Slurm job
  std::string mpi_plugin{};       // of srun; empty for the cluster's default
  Variables passed_on{};  // the user's `-x NAME=VALUE`, where the launcher has no such option

  // `exported` reaches every rank.
  [[nodiscard]] Invocation job(const Placement& placement, const Variables& exported) const;

  // One process of `words` on `host`, beside whatever else of the job runs there. It sees all of
  // the job's processors and GPUs on that host.
  [[nodiscard]] Invocation on_host(const std::string& host, const std::vector<std::string>& words,
                                   const Variables& exported) const;

  // The user's options that are about ranks, and so mean nothing for one process on a host.
  [[nodiscard]] std::vector<std::string> options_unused_on_host() const;

  // Succeeds if mpirun can start a process on `host`.
  [[nodiscard]] Invocation probe(const std::string& host) const;

  // With any number of dashes, and with or without `=value`.
  [[nodiscard]] bool has_option(std::string_view name) const;
  [[nodiscard]] std::string value_of(std::string_view name) const;  // empty if not given
};

}  // namespace stepwell::launch
