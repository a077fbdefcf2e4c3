#include "launch/plan.h"

#include <stepwell/error.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "base/error.h"
#include "base/logger.h"
#include "base/machine.h"
#include "base/words.h"
#include "coordinator/regroup_messages.h"
#include "launch/elastic/agent_link.h"
#include "launch/supervisor.h"
#include "transport/mpi/module.h"

namespace stepwell::launch {
namespace {

constexpr Duration kSlurmPatience = std::chrono::seconds(60);

// By its files, since starting it to ask would slow every start.
Launcher::Kind kind_of_mpirun() {
  const std::filesystem::path program = std::filesystem::canonical(path_of_program("mpirun"));
  const auto has = [&](const char* name) { return exists(program.parent_path() / name); };
  // Intel's is a script beside it, and Debian keeps both families in one folder.
  const bool hydra = program.extension() == ".hydra" || (has("mpiexec.hydra") && !has("ompi_info"));
  return hydra ? Launcher::Kind::kHydra : Launcher::Kind::kMpirun;
}

Launcher::Kind choose_launcher(const std::optional<std::string>& asked,
                               const std::vector<Host>& hosts) {
  const bool in_slurm = environment_variable("SLURM_JOB_ID").has_value();
  const bool here =
      hosts.empty() ? !in_allocation() : std::ranges::all_of(hosts, is_this_host, &Host::name);
  const char* otherwise = here && path_of_program("mpirun").empty() ? "local" : "mpirun";
  const std::string name = asked.value_or(in_slurm && hosts.empty() ? "srun" : otherwise);
  if (name == "local") {
    if (here || hosts.empty()) return Launcher::Kind::kLocal;
    throw invalid("--launcher local starts ranks on this host only; other hosts need mpirun");
  }
  if (name != "mpirun" && name != "srun") {
    throw invalid("--launcher takes mpirun, srun or local, not '{}'", name);
  }
  if (name == "srun" && (!in_slurm || !hosts.empty())) {
    throw invalid("srun needs a Slurm allocation (sbatch or salloc), and takes its hosts from it");
  }
  require_program(name);
  return name == "srun" ? Launcher::Kind::kSrun : kind_of_mpirun();
}

// Open MPI's `-x NAME[=VALUE]`, for launchers that pass the whole environment on.
void adopt_exports(Launcher& launcher) {
  const std::vector<std::string> words = std::exchange(launcher.options, {});
  for (std::size_t i = 0; i < words.size(); ++i) {
    if (words[i] != "-x" || i + 1 == words.size()) {
      launcher.options.push_back(words[i]);
    } else if (const std::size_t at = words[++i].find('='); at != std::string::npos) {
      launcher.passed_on[words[i].substr(0, at)] = words[i].substr(at + 1);
    }
  }
  if (launcher.kind == Launcher::Kind::kLocal && !launcher.options.empty()) {
    throw invalid("`launch` has no option {}, and there is no mpirun to pass it on to",
                  launcher.options[0]);
  }
}

// With no module on this host, the nodes may have one, or the program an MPI of its own.
std::string choose_mpi_plugin() {
  using Protocol = stepwell::Launcher::Protocol;
  const std::string plugins = capture_output({"srun", "--mpi=list"}, kSlurmPatience);
  const auto offers = [&](const char* name) { return plugins.find(name) != std::string::npos; };
  try {
    const MpiModule module = MpiModule::find();
    if (offers("pmix") && module.suits(Protocol::kPmix)) return "pmix";
    if (offers("pmi2") && module.suits(Protocol::kPmi)) return "pmi2";
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnsupported) throw;
  }
  return offers("pmix") ? "pmix" : "";
}

// The allocation's nodes. They share the ranks evenly if there are more than Slurm has planned for.
std::vector<Host> slurm_hosts(std::optional<int> ranks, const std::string& component) {
  const auto variable = [&](const char* name) {
    return environment_variable((name + component).c_str()).value_or("");
  };
  const std::string names = capture_output(
      {"scontrol", "show", "hostnames", variable("SLURM_JOB_NODELIST")}, kSlurmPatience);
  std::vector<Host> hosts;
  for (const std::string_view name : split(names, "\n")) {
    // Slurm's own warnings, which have spaces, come mixed in.
    if (name.find(' ') == std::string_view::npos) hosts.push_back({std::string(name)});
  }
  const std::vector<int> counts = parse_slurm_counts(variable("SLURM_TASKS_PER_NODE"));
  if (counts.size() != hosts.size()) return hosts;
  std::vector<Host> planned = hosts;
  for (std::size_t i = 0; i < hosts.size(); ++i) planned[i].slots = counts[i];
  return ranks.value_or(0) > total_slots(planned) ? hosts : planned;
}

// The components of a heterogeneous job that `--het-group=0,2-3` names, as their variables end.
std::vector<std::string> named_components(const std::string& list) {
  const int count = whole_number(environment_variable("SLURM_HET_SIZE").value_or("")).value_or(0);
  std::set<int> numbers;
  for (const std::string_view range : split(list, "[,]")) {
    const int first = whole_number(range.substr(0, range.find('-'))).value_or(-1);
    const int last = whole_number(range.substr(range.find('-') + 1)).value_or(-1);
    if (first < 0 || last < first || last >= count) {
      throw invalid("--het-group names '{}', but this Slurm job has {}", range,
                    count_of(count, "heterogeneous component"));
    }
    for (int number = first; number <= last; ++number) numbers.insert(number);
  }
  std::vector<std::string> endings;
  endings.reserve(numbers.size());
  for (const int number : numbers) endings.push_back(fmt::format("_HET_GROUP_{}", number));
  return endings;
}

// srun's options hold for each component, so several take as many ranks as Slurm has planned.
std::vector<Host> hosts_of_components(Launcher& launcher, const LaunchRequest& request) {
  const std::vector<std::string> components = named_components(launcher.value_of("het-group"));
  const int count = whole_number(environment_variable("SLURM_HET_SIZE").value_or("")).value_or(0);
  if (components.empty() && count > 1) {
    Logger().warn(
        "the job gets only the first of this Slurm job's {} components; add --het-group=0-{} for "
        "all, or --het-group=0",
        count, count - 1);
  }
  if (components.size() < 2)
    return slurm_hosts(request.ranks, components.empty() ? "" : components[0]);
  std::vector<Host> hosts;
  for (const std::string& component : components) {
    std::ranges::move(slurm_hosts({}, component), std::back_inserter(hosts));
  }
  if (request.may_shrink || request.ranks.value_or(total_slots(hosts)) != total_slots(hosts)) {
    throw invalid(
        "several components get the {} tasks that Slurm has planned for them; leave out -n and "
        "--min-ranks",
        total_slots(hosts));
  }
  launcher.spans_components = true;
  return hosts;
}

int default_ranks(const std::vector<Host>& hosts) {
  int ranks = 0;
  for (const Host& host : hosts) ranks += std::max(host.slots, 1);
  if (hosts.empty()) {
    for (const int count :
         parse_slurm_counts(environment_variable("SLURM_TASKS_PER_NODE").value_or(""))) {
      ranks += count;
    }
  }
  if (ranks == 0) throw invalid("say how many ranks to start, with -n");
  return ranks;
}

}  // namespace

LaunchPlan make_plan(LaunchRequest request) {
  std::vector<Host>& hosts = request.hosts;
  LaunchPlan plan;
  plan.launcher = {choose_launcher(request.launcher, hosts), request.options, request.command,
                   geteuid() == 0, usable_processors()};
  // Given hosts may have a program that this one lacks.
  if (hosts.empty()) require_program(request.command[0]);
  const bool by_srun = plan.launcher.kind == Launcher::Kind::kSrun;
  const bool local = plan.launcher.kind == Launcher::Kind::kLocal;
  if (by_srun && !plan.launcher.has_option("mpi")) plan.launcher.mpi_plugin = choose_mpi_plugin();
  if (local || plan.launcher.kind == Launcher::Kind::kHydra) adopt_exports(plan.launcher);
  // mpirun finds the allocation's nodes by itself, but must be given them to leave one out.
  plan.hosts_are_slurms = by_srun || (!local && hosts.empty() && request.may_shrink &&
                                      environment_variable("SLURM_JOB_ID").has_value());
  if (plan.hosts_are_slurms) hosts = hosts_of_components(plan.launcher, request);
  const int ranks = request.ranks ? *request.ranks : default_ranks(hosts);
  plan.restarts = {.ranks = ranks, .min_ranks = ranks, .hosts = std::move(hosts)};
  plan.min_ranks_given = request.may_shrink;
  return plan;
}

void make_elastic(LaunchPlan& plan) {
  RestartPolicy::Options& restarts = plan.restarts;
  plan.elastic = true;
  if (!plan.min_ranks_given) restarts.min_ranks = 1;
  if (restarts.ranks > kMaxElasticRanks) {
    throw invalid("an elastic job has at most {} ranks; lower -n, or use in_memory instead",
                  kMaxElasticRanks);
  }
  if (plan.launcher.spans_components) {
    throw invalid("an elastic job runs in one component of a Slurm job; name one in --het-group");
  }
  const bool local = plan.launcher.kind == Launcher::Kind::kLocal;
  if (!local && restarts.hosts.empty() && environment_variable("SLURM_JOB_ID")) {
    restarts.hosts = slurm_hosts(restarts.ranks, "");
    plan.hosts_are_slurms = true;
  } else if (restarts.hosts.empty()) {
    if (!local && in_allocation()) {
      throw invalid("an elastic job must know its hosts; name the scheduler's file in --hostfile");
    }
    restarts.hosts = {{"localhost", restarts.ranks}};
  }
  if (const auto unused = plan.launcher.options_unused_on_host(); !unused.empty()) {
    Logger().warn("`launch` starts the ranks of an elastic job itself, so it ignores {}",
                  join(unused, " "));
  }
}

std::string ask_slurm_for_end_time() {
  const std::string answer =
      capture_output({"env", "SLURM_TIME_FORMAT=%s", "squeue", "--noheader", "--format=%A %L %e",
                      "--jobs", environment_variable("SLURM_JOB_ID").value_or("")},
                     kSlurmPatience);
  // The id of an array's last task also lists its siblings.
  for (const std::string_view line : split(answer, "\n")) {
    const std::vector<std::string_view> fields = split(line, " ");
    if (fields.size() != 3 || fields[0] != environment_variable("SLURM_JOB_ID")) continue;
    const bool is_time = fields[2].find_first_not_of("0123456789") == std::string_view::npos;
    return is_time && fields[1] != "UNLIMITED" ? std::string(fields[2]) : "";
  }
  throw Error(ErrorCode::kFailed, "squeue does not list this job");
}

}  // namespace stepwell::launch
