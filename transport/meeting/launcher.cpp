#include "transport/meeting/launcher.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "base/error.h"
#include "base/text.h"
#include "transport/launch_calls.h"

namespace stepwell {
namespace {

using Protocol = Launcher::Protocol;

// MPICH's mpiexec names its job in no variable, but tells each host's proxy where it listens.
std::string hydras_address() {
  constexpr int kMostAncestors = 32;
  pid_t process = getppid();
  for (int i = 0; i < kMostAncestors && process > 0; ++i) {
    std::ifstream words(fmt::format("/proc/{}/cmdline", process));
    std::string word;
    if (std::getline(words, word, '\0') && word.ends_with("pmi_proxy")) {
      while (std::getline(words, word, '\0') && word != "--control-port") {
      }
      return std::getline(words, word, '\0') ? word : "";
    }
    std::ifstream status(fmt::format("/proc/{}/status", process));
    while (std::getline(status, word) && !word.starts_with("PPid:")) {
    }
    process = whole_number(trimmed(word.substr(word.find(':') + 1))).value_or(0);
  }
  return {};
}

class LauncherFinder {
 public:
  explicit LauncherFinder(const Variables& variables) : variables_(variables) {}

  // Ranks inherit the variables of whatever started their launcher, so the order matters.
  [[nodiscard]] std::optional<Launcher> find() const {
    if (has("TORCHELASTIC_RUN_ID") && has_address()) return unless_alone(by_address());
    if (has("OMPI_COMM_WORLD_SIZE")) return open_mpi();
    if (has("PMIX_RANK") || has("PMI_RANK") || has("PMI_SIZE")) return by_process_manager();
    if (has_address()) return unless_alone(by_address());
    // Unlike SLURM_NTASKS, this is not set in the shell of a batch script.
    if (auto step = has("SLURM_STEP_NUM_TASKS") ? unless_alone(srun()) : std::nullopt) return step;
    if (!has(kLaunchLinkVariable) || !has(kLocalRanksVariable)) return std::nullopt;
    return unless_alone({.name = "stepwell launch",
                         .rank = number("RANK").value_or(0),
                         .size = number("WORLD_SIZE"),
                         .one_host = true});
  }

  [[nodiscard]] bool has(const char* name) const { return variables_(name).has_value(); }
  [[nodiscard]] bool has_rank() const { return has("RANK") || has("JOB_COMPLETION_INDEX"); }

 private:
  [[nodiscard]] bool has_address() const {
    return has_rank() && has("WORLD_SIZE") && has("MASTER_ADDR");
  }

  [[nodiscard]] std::optional<int> number(const char* name) const {
    const std::optional<std::string> text = variables_(name);
    if (!text) return std::nullopt;
    if (const int value = whole_number(*text).value_or(-1); value >= 0) return value;
    throw invalid("{} is '{}', which no launcher would set; correct it, or unset it", name,
                  printable(*text));
  }

  // Empty if none of them is set.
  [[nodiscard]] std::string values_of(std::initializer_list<const char*> names) const {
    std::string text;
    for (const char* name : names) {
      if (const auto value = variables_(name)) text += fmt::format("{}={}\n", name, *value);
    }
    return text;
  }

  static std::optional<Launcher> unless_alone(Launcher launcher) {
    if (launcher.rank >= launcher.size.value_or(1)) {
      throw invalid("by the variables of {} this is rank {} of {}, but ranks count from 0",
                    launcher.name, launcher.rank, launcher.size.value_or(1));
    }
    return launcher.size > 1 ? std::optional(std::move(launcher)) : std::nullopt;
  }

  [[nodiscard]] Launcher by_address() const {
    const std::optional<int> size = number("WORLD_SIZE");
    return {.name = has("TORCHELASTIC_RUN_ID") ? "torchrun" : "a launcher that sets WORLD_SIZE",
            .rank = number(has("RANK") ? "RANK" : "JOB_COMPLETION_INDEX").value(),
            .size = size,
            .one_host = number("LOCAL_WORLD_SIZE") == size,
            .job = values_of({"MASTER_ADDR", "MASTER_PORT"}),
            .by_address = true};
  }

  [[nodiscard]] Launcher open_mpi() const {
    const std::optional<int> size = number("OMPI_COMM_WORLD_SIZE");
    const bool is_orte = has("OMPI_MCA_orte_hnp_uri");
    return {.name = is_orte ? "the mpirun of Open MPI 4" : "the mpirun of Open MPI 5",
            .protocol = is_orte ? Protocol::kOrte : Protocol::kPrrte,
            .rank = number("OMPI_COMM_WORLD_RANK").value_or(0),
            .size = size,
            .one_host = number("OMPI_COMM_WORLD_LOCAL_SIZE") == size,
            .job = values_of({"PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri"})};
  }

  [[nodiscard]] Launcher srun() const {
    // In a heterogeneous step, the step's own numbers are those of one component.
    const bool in_parts = has("SLURM_HET_SIZE");
    return {.name = "srun",
            .rank = number("SLURM_PROCID").value_or(0),
            .size = std::max(number("SLURM_STEP_NUM_TASKS"),
                             in_parts ? number("SLURM_NTASKS") : std::nullopt),
            .one_host = !in_parts && number("SLURM_STEP_NUM_NODES") == 1,
            .job = values_of(
                {"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"})};
  }

  [[nodiscard]] std::optional<Launcher> by_process_manager() const {
    const bool pmix = has("PMIX_RANK");
    const Protocol protocol = pmix ? Protocol::kPmix : Protocol::kPmi;
    const int rank = number(pmix ? "PMIX_RANK" : "PMI_RANK").value_or(0);
    const std::optional<int> size = number("PMI_SIZE");
    // Inside an allocation, mpiexec starts its proxies with srun.
    const bool hydra = !pmix && has("MPI_LOCALNRANKS");
    if (hydra || !has("SLURM_STEP_NUM_TASKS")) {
      const std::string job =
          values_of({"PMIX_NAMESPACE", "I_MPI_HYDRA_UUID", "PALS_APID", "PMI_JOBID"});
      return Launcher{.name = hydra ? "the mpiexec of MPICH or its kin" : "mpiexec",
                      .protocol = protocol,
                      .rank = rank,
                      .size = size,
                      .one_host = hydra && number("MPI_LOCALNRANKS") == size,
                      .job = hydra ? job + hydras_address() : job};
    }
    Launcher step = srun();
    step.protocol = protocol;
    step.rank = rank;
    step.size = std::max(step.size, size);
    // A cluster's default may be PMIx or PMI-2, which a lone task has no need of.
    if (step.size == 1 && rank == 0 && !has("SLURM_HET_SIZE")) return std::nullopt;
    return step;
  }

  const Variables& variables_;
};

}  // namespace

std::optional<Launcher> find_launcher(const Variables& variables) {
  return LauncherFinder(variables).find();
}

std::optional<std::string> describe_missing_variable(const Variables& variables) {
  const bool has_rank = LauncherFinder(variables).has_rank();
  const bool has_address = variables("MASTER_ADDR").has_value();
  const std::optional<std::string> size = variables("WORLD_SIZE");
  if (size && whole_number(*size) <= 1) return std::nullopt;
  if (std::ranges::count(std::array{has_rank, has_address, size.has_value()}, true) != 2) {
    return std::nullopt;
  }
  return fmt::format(
      "{} is not set, so this process is alone. To meet other ranks it needs RANK (or "
      "JOB_COMPLETION_INDEX), WORLD_SIZE, and MASTER_ADDR as the host of rank 0; or set "
      "WORLD_SIZE=1",
      !has_rank ? "RANK"
      : !size   ? "WORLD_SIZE"
                : "MASTER_ADDR");
}

}  // namespace stepwell
