#include "launch/launcher.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/machine.h"
#include "base/text.h"
#include "launch/local_ranks.h"

namespace stepwell::launch {
namespace {

using Words = std::vector<std::string>;

void append(Words& words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
}

// "mca" for "--mca" or "-mca", "mpi" for "--mpi=pmix"; empty for a word that is no option.
std::string_view option_name(std::string_view word) {
  if (!word.starts_with('-')) return {};
  word.remove_prefix(word.starts_with("--") ? 2 : 1);
  return word.substr(0, word.find('='));
}

bool is_setting(std::string_view word) { return option_name(word).ends_with("mca"); }

// Both launchers read ":" as the start of another program, and mpirun picks its settings out of the
// whole line. Inside one quoted word they see neither.
Words shielded(const Words& command) {
  const auto misread = [](const std::string& word) {
    return word == ":" || is_setting(word) || word == "-am" || option_name(word) == "tune";
  };
  if (std::ranges::none_of(command, misread) && !command[0].starts_with('-')) return command;
  std::string script = "exec";
  for (const std::string& word : command) script += " '" + replaced(word, "'", "'\\''") + "'";
  return {"sh", "-c", script};
}

void set_default(Invocation& invocation, const char* name, const std::string& value) {
  if (!environment_variable(name)) invocation.environment[name] = value;
}

bool stays_on_this_host(const Placement& placement) {
  if (placement.hosts.empty()) return !in_allocation();
  return placement.hosts.size() == 1 && placement.hosts[0].name == "localhost";
}

Invocation plain_mpirun(const Launcher& launcher, int ranks) {
  Invocation invocation{{"mpirun", "-n", std::to_string(ranks)}};
  if (launcher.as_root && !launcher.has_option("allow-run-as-root")) {
    invocation.words.emplace_back("--allow-run-as-root");
  }
  // By default mpirun pauses for a second between the signals that end a failed job.
  set_default(invocation, "OMPI_MCA_odls_base_sigkill_timeout", "0");
  return invocation;
}

std::string host_list(const Placement& placement) {
  Words hosts;
  hosts.reserve(placement.hosts.size());
  for (const Host& host : placement.hosts) {
    hosts.push_back(fmt::format("{}:{}", host.name, host.slots));
  }
  return fmt::format("{}", fmt::join(hosts, ","));
}

// It binds no rank, and passes the whole environment on.
Invocation hydra(int ranks, const std::string& hosts) {
  Invocation invocation{{"mpirun", "-n", std::to_string(ranks)}};
  if (!hosts.empty()) append(invocation.words, {"-hosts", hosts});
  return invocation;
}

// Hydra ends a job only when a signal ends a rank, does not say which, and ORs all statuses. It
// signals whole process groups, so this has nothing to pass on. The pause is for others' last
// words.
constexpr const char* kHydrasRank = R"(trap : USR1; "$@"; status=$?
case $status in 0|75) exit $status; esac
printf '@stepwell %s {"event":"exited","rank":%d,"status":%d}\n' \
  "$STEPWELL_LAUNCH_TOKEN" "$PMI_RANK" $status >&2
sleep 0.2; kill -KILL $$)";

Invocation local_ranks(int ranks) {
  // Read once: the link changes if the program is installed anew under a job.
  static const std::string program = std::filesystem::read_symlink("/proc/self/exe");
  return {{program, std::string(kRanksCommand), std::to_string(ranks)}};
}

Invocation mpirun(const Launcher& launcher, const Placement& placement, const Variables& exported) {
  Invocation invocation = plain_mpirun(launcher, placement.ranks);
  const auto given = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::any_of(names, [&](auto name) { return launcher.has_option(name); });
  };
  // A rank has threads that save and send heartbeats, which one core would starve.
  if (!given({"bind-to", "map-by", "rankfile", "rf", "cpu-set", "cpu-list"})) {
    append(invocation.words, {"--bind-to", "none"});
  }
  if (!placement.hosts.empty()) {
    append(invocation.words, {"--host", host_list(placement)});
  } else if (!given({"oversubscribe", "nooversubscribe", "map-by"})) {
    invocation.words.emplace_back("--oversubscribe");
  }
  if (stays_on_this_host(placement)) {
    // Spares each start the search for network hardware.
    set_default(invocation, "OMPI_MCA_pml", "ob1");
    if (placement.ranks > launcher.cores) {
      set_default(invocation, "OMPI_MCA_mpi_yield_when_idle", "1");
    }
  }
  for (const auto& [name, value] : exported) append(invocation.words, {"-x", name});
  return invocation;
}

Invocation srun(const Launcher& launcher, const Placement& placement) {
  Invocation invocation{{"srun", "--kill-on-bad-exit=1", "--export=ALL"}};
  if (!launcher.mpi_plugin.empty()) invocation.words.push_back("--mpi=" + launcher.mpi_plugin);
  if (launcher.spans_components) return invocation;
  invocation.words.push_back(fmt::format("--ntasks={}", placement.ranks));
  if (!placement.left_out.empty()) {
    append(invocation.words, {fmt::format("--nodes={}", placement.hosts.size()),
                              fmt::format("--exclude={}", fmt::join(placement.left_out, ","))});
  }
  // Since Slurm 22.05, srun does not take this from the job.
  if (const auto cpus = environment_variable("SLURM_CPUS_PER_TASK")) {
    set_default(invocation, "SRUN_CPUS_PER_TASK", *cpus);
  }
  return invocation;
}

// Whether an option says how to reach a host or what a process gets there, and not how to place
// several.
bool fits_one_process(Launcher::Kind kind, std::string_view word) {
  const std::string_view name = option_name(word);
  const auto among = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, name) != names.end();
  };
  if (kind == Launcher::Kind::kMpirun) {
    return is_setting(word) || among({"prefix", "launch-agent", "tune", "allow-run-as-root", "x",
                                      "wdir", "wd", "path"});
  }
  if (kind == Launcher::Kind::kHydra) {
    return name.starts_with("launcher") || name.starts_with("bootstrap") ||
           name.starts_with("genv") || among({"iface", "localhost", "rmk", "wdir"});
  }
  if (!word.starts_with("--")) return name.find_first_of("clmnNrwxK") != 0;
  return !name.ends_with("-per-task") && !name.starts_with("ntasks") && !name.ends_with("-bind") &&
         !among({"distribution", "exact", "exclude", "exclusive", "hint", "label", "mpi",
                 "nodelist", "nodes", "relative"});
}

// The user's options that do or do not fit one process, each with its values.
Words options_that(bool fit, const Launcher& launcher) {
  Words chosen;
  bool choose = false;
  int values = 0;  // of a setting, which may begin with a dash
  for (const std::string& word : launcher.options) {
    if (values-- <= 0 && word.starts_with('-')) {
      choose = fits_one_process(launcher.kind, word) == fit;
      values = is_setting(word) ? 2 : 0;
    }
    if (choose) chosen.push_back(word);
  }
  return chosen;
}

Invocation mpirun_on(const Launcher& launcher, const std::string& host) {
  const bool open_mpi = launcher.kind == Launcher::Kind::kMpirun;
  Invocation invocation = open_mpi ? plain_mpirun(launcher, 1) : hydra(1, host);
  if (open_mpi) append(invocation.words, {"--bind-to", "none", "--host", host + ":1"});
  invocation.environment.insert(launcher.passed_on.begin(), launcher.passed_on.end());
  append(invocation.words, options_that(true, launcher));
  return invocation;
}

Invocation srun_on(const Launcher& launcher, const std::string& host) {
  Invocation invocation{{"srun", "--mpi=none", "--export=ALL", "--overlap", "--whole",
                         "--cpu-bind=none", "--nodes=1", "--ntasks=1", "--nodelist=" + host}};
  append(invocation.words, options_that(true, launcher));
  return invocation;
}

}  // namespace

bool in_allocation() {
  constexpr std::array kAllocations{"SLURM_JOB_ID", "PBS_NODEFILE", "LSB_JOBID", "PE_HOSTFILE"};
  return std::ranges::any_of(
      kAllocations, [](const char* name) { return environment_variable(name).has_value(); });
}

Invocation Launcher::job(const Placement& placement, const Variables& exported) const {
  Invocation invocation = kind == Kind::kSrun    ? srun(*this, placement)
                          : kind == Kind::kHydra ? hydra(placement.ranks, host_list(placement))
                          : kind == Kind::kLocal ? local_ranks(placement.ranks)
                                                 : mpirun(*this, placement, exported);
  invocation.environment.insert(exported.begin(), exported.end());
  invocation.environment.insert(passed_on.begin(), passed_on.end());
  append(invocation.words, options);
  if (kind == Kind::kHydra) append(invocation.words, {"sh", "-c", kHydrasRank, "sh"});
  append(invocation.words, shielded(command));
  return invocation;
}

Invocation Launcher::on_host(const std::string& host, const Words& words,
                             const Variables& exported) const {
  Invocation invocation = kind == Kind::kSrun ? srun_on(*this, host) : mpirun_on(*this, host);
  for (const auto& [name, value] : exported) {
    if (kind == Kind::kMpirun) append(invocation.words, {"-x", name});
    invocation.environment[name] = value;
  }
  append(invocation.words, shielded(words));
  return invocation;
}

Words Launcher::options_unused_on_host() const { return options_that(false, *this); }

Invocation Launcher::probe(const std::string& host) const {
  Invocation invocation = mpirun_on(*this, host);
  if (kind == Kind::kLocal) invocation.words.clear();
  invocation.words.emplace_back("true");
  return invocation;
}

bool Launcher::has_option(std::string_view name) const {
  return std::ranges::any_of(options, [&](const auto& word) { return option_name(word) == name; });
}

std::string Launcher::value_of(std::string_view name) const {
  const auto word = std::ranges::find(options, name, option_name);
  if (word == options.end()) return {};
  if (const std::size_t at = word->find('='); at != std::string::npos) return word->substr(at + 1);
  return word + 1 == options.end() ? "" : word[1];
}

}  // namespace stepwell::launch
