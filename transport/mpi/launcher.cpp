#include "transport/mpi/launcher.h"

#include <limits>

#include "base/error.h"
#include "base/text.h"

namespace stepwell {
namespace {

std::optional<int> read_number(const Variables& variables, const char* name) {
  const std::optional<std::string> text = variables(name);
  if (!text) return std::nullopt;
  const std::int64_t number = parse_integer(*text).value_or(-1);
  if (number < 0 || number > std::numeric_limits<int>::max()) {
    throw invalid(
        "{} is '{}', which no launcher would set; unset it, or start the job with mpirun or srun",
        name, printable(*text));
  }
  return static_cast<int>(number);
}

}  // namespace

std::optional<Launcher> find_launcher(const Variables& variables) {
  using Protocol = Launcher::Protocol;
  const auto number = [&](const char* name) { return read_number(variables, name); };

  // This comes first: inside an allocation, mpirun's ranks inherit Slurm's variables too.
  if (const auto size = number("OMPI_COMM_WORLD_SIZE")) {
    return Launcher{Protocol::kOpenMpi, false, number("OMPI_COMM_WORLD_RANK"), size};
  }

  // Unlike SLURM_NTASKS, this is not set in the shell of a batch script.
  const std::optional<int> tasks = number("SLURM_STEP_NUM_TASKS");
  // A cluster's default may be PMIx or PMI-2, which a lone task has no need of. In a heterogeneous
  // job the number is that of one component.
  const bool lone = tasks == 1 && !variables("SLURM_HET_SIZE");
  if (const auto rank = number("PMIX_RANK")) {
    if (lone && rank == 0) return std::nullopt;
    return Launcher{Protocol::kPmix, tasks.has_value(), rank, tasks};
  }
  const std::optional<int> rank = number("PMI_RANK");
  const std::optional<int> size = number("PMI_SIZE");
  if (tasks == 1 && size == 1) return std::nullopt;
  if (rank || size) return Launcher{Protocol::kPmi, tasks && tasks == size, rank, size};

  if (tasks.value_or(1) > 1) {
    throw invalid(
        "srun started {} tasks without MPI support, so they cannot find each other; use `srun "
        "--mpi=pmix` (`srun --mpi=list` shows what this cluster has)",
        *tasks);
  }
  return std::nullopt;
}

void check_launcher_suits(const Launcher& launcher, const std::string& library) {
  if (launcher.is_srun && launcher.protocol == Launcher::Protocol::kPmi &&
      library.starts_with("Open MPI")) {
    throw invalid(
        "srun offers its tasks PMI-2, but with {} stepwell needs PMIx; use `srun --mpi=pmix`, or "
        "mpirun inside the allocation",
        library);
  }
}

void check_world(const Launcher& launcher, int rank, int size, const std::string& library) {
  // A larger world is fine: srun gives each part of a heterogeneous job its own size.
  const bool too_small = size < launcher.size.value_or(1) || size <= launcher.rank.value_or(0);
  if (!too_small) return;
  throw invalid(
      "{} started this process as rank {}{}, but {} takes it for rank {} of {}; {}, or build "
      "stepwell against the launcher's own MPI",
      launcher.name(), launcher.rank.value_or(0),
      launcher.size ? fmt::format(" of {}", *launcher.size) : "", library, rank, size,
      launcher.is_srun ? "use `srun --mpi=pmix`" : "use the mpirun that came with that library");
}

}  // namespace stepwell
