#include <algorithm>

#include "base/error.h"
#include "base/machine.h"
#include "base/words.h"
#include "launch/plan.h"
#include "tools/doctor/host_checks.h"
#include "transport/meeting/start.h"
#include "transport/mpi/module.h"
#include "transport/networks.h"

namespace stepwell {
namespace {

using Kind = launch::Launcher::Kind;

// With no launcher, only `launch`'s choice of one can be checked.
std::optional<Kind> check_launch(Findings& findings) try {
  if (const auto missing = describe_missing_variable(environment_variable))
    throw invalid("{}", *missing);
  const Kind kind = launch::make_plan({.command = {"true"}, .ranks = 1}).launcher.kind;
  const std::string choice =
      kind == Kind::kLocal
          ? "start ranks itself, on this host only"
          : "use " + launch::path_of_program(kind == Kind::kSrun ? "srun" : "mpirun");
  findings.add("launcher", Findings::Outcome::kOk,
               fmt::format("none started this process, and `stepwell launch` would {}. To test "
                           "several ranks, start `stepwell doctor` as you start a job",
                           choice));
  return kind;
} catch (const Error& error) {
  findings.add("launcher", Findings::Outcome::kWarning, error.what());
  return std::nullopt;
}

void check_mpi(StartDescription start, std::optional<Kind> chosen, Findings& findings) {
  if (start.why_no_mpi.empty() && (chosen == Kind::kMpirun || chosen == Kind::kHydra) &&
      !MpiModule::find().suits(chosen == Kind::kHydra ? Launcher::Protocol::kPmi
                                                      : Launcher::Protocol::kOrte)) {
    start.why_no_mpi = fmt::format("the MPI module is for {}, which does not work with {}",
                                   start.mpi, launch::path_of_program("mpirun"));
  }
  if (start.why_no_mpi.empty()) return findings.add("MPI", Findings::Outcome::kOk, start.mpi);
  const bool on_offer = start.launcher ? start.launcher->protocol != Launcher::Protocol::kNone
                                       : !launch::path_of_program("mpirun").empty();
  const bool missed = on_offer && environment_variable("STEPWELL_MPI") != "off";
  findings.add(
      "MPI", missed ? Findings::Outcome::kWarning : Findings::Outcome::kSkipped,
      fmt::format("{}. Ranks use stepwell's own links instead{}", start.why_no_mpi,
                  missed ? "; `stepwell build-mpi` builds a module for this site's MPI" : ""));
}

}  // namespace

Group check_start(Duration patience, const Interruption& interruption, Findings& findings) {
  std::optional<StartDescription> start;
  std::optional<Kind> chosen;
  Group group = Group::alone();
  try {
    start = describe_start();
    if (start->launcher) {
      group = launched_group(patience, [&] { interruption.check(); });
      findings.add(
          "launcher", Findings::Outcome::kOk,
          fmt::format("{} started {}{}", start->launcher->name, count_of(group.size(), "rank"),
                      group.size() > 1 ? ", which met " + start->meeting : ""));
    } else {
      chosen = check_launch(findings);
    }
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInterrupted) throw;
    findings.fail("launcher", error);
  }
  if (start) {
    check_mpi(*start, chosen, findings);
  } else {
    findings.add("MPI", Findings::Outcome::kSkipped, "mend what `launcher` says first");
  }
  return group;
}

void check_network(const Group& group, Findings& findings) try {
  const std::vector<InterfaceAddress> all = interface_addresses();
  const std::vector<std::string> advertised =
      advertised_addresses(all, environment_variable("STEPWELL_INTERFACE").value_or(""));
  if (advertised.empty()) {
    throw invalid("{} has no interface that is up; ranks need at least loopback", host_name());
  }
  Carrier carrier = group.communicator().carrier();
  std::string detail = "between hosts, sums on CPUs go through " + carrier.name;
  if (group.size() == 1) {
    const auto& [interface, address] =
        *std::ranges::find(all, advertised.front(), &InterfaceAddress::address);
    detail = fmt::format(
        "other hosts would first call this one at {} on {}; STEPWELL_INTERFACE "
        "names another",
        address, interface);
    const bool has_mpi = std::ranges::any_of(findings.diagnosis.checks, [](const auto& check) {
      return check.name == "MPI" && check.outcome == Findings::Outcome::kOk;
    });
    carrier.warning = has_mpi ? "" : describe_faster_network(interface, all, "/sys/class");
  }
  if (carrier.warning.empty()) return findings.add("network", Findings::Outcome::kOk, detail);
  findings.add("network", Findings::Outcome::kWarning, carrier.warning);
} catch (const Error& error) {
  findings.fail("network", error);
}

}  // namespace stepwell
