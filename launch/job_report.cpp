#include "launch/job_report.h"

#include <stepwell/error.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/words.h"

namespace stepwell::launch {
namespace {

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// Empty if `key` is not there.
std::string_view after(std::string_view text, std::string_view key) {
  const std::size_t position = text.find(key);
  return position == std::string_view::npos ? "" : trimmed(text.substr(position + key.size()));
}

std::string word_after(std::string_view text, std::string_view key) {
  const std::string_view rest = after(text, key);
  return std::string(rest.substr(0, rest.find_first_of(" :")));
}

std::optional<int> number_after(std::string_view text, std::string_view key) {
  const std::string_view rest = after(text, key);
  return whole_number(rest.substr(0, rest.find_first_not_of("0123456789")));
}

std::vector<int> list_of(std::optional<int> rank) {
  return rank ? std::vector{*rank} : std::vector<int>();
}

}  // namespace

void JobReport::read_event(std::string_view json) {
  try {
    const auto event = nlohmann::json::parse(json);
    const std::string kind = event.at("event");
    if (kind == "rank") {
      const int rank = event.at("rank");
      if (rank >= 0 && rank < placement_.ranks) hosts_[rank] = event.value("host", "");
    } else if (kind == "started") {
      const std::int64_t step = event.at("step");
      if (!published_step_) std::tie(run_, started_step_) = std::pair(event.value("run", ""), step);
      ++runs_started_;
      stopped_ = exiting_ = false;
      forget_caught_failure();
    } else if (kind == "published") {
      published_step_ = event.at("step").get<std::int64_t>();
      const std::string run = event.value("run", "");
      if (std::exchange(run_, run) != run) started_step_.reset();
    } else if (kind == "finished") {
      stopped_ = event.at("outcome") == "stopped";
      outlives_stop_ = event.value("may_go_on", false);
      own_stop_ = std::exchange(stop_asked_, false);
      end_run();
    } else if (kind == "elastic") {
      asks_for_elastic_ = true;
    } else if (kind == "stop_asked") {
      stop_asked_ = true;
    } else if (kind == "failed") {
      read_failure({event.value("ranks", std::vector<int>()),
                    event.value("hosts", std::vector<std::string>()), event.value("message", ""),
                    std::clamp(event.value("status", 1), 1, 255), event.value("may_go_on", false)});
    } else if (kind == "exited" && !lost_ && !exited_) {
      const int status = event.at("status");
      const std::vector<int> ranks{event.at("rank").get<int>()};
      if (status > 128) {
        lost_ = {ranks, {}, fmt::format("was killed by signal {}", status - 128)};
      } else {
        exited_ = {ranks, {}, fmt::format("exited with status {}", status), status};
      }
    } else if (kind == "exiting") {
      exiting_ = true;
      uncaught_ = uncaught_ || (failure_ && event.value("uncaught", false));
    }
  } catch (const nlohmann::json::exception&) {
    return;  // Cut short or mixed with other output; the exit status still tells.
  }
}

void JobReport::read_failure(Fault fault) {
  forget_caught_failure();
  if (!failure_ || (!failure_->names_someone() && fault.names_someone()))
    failure_ = std::move(fault);
  stopped_ = false;
  end_run();
}

void JobReport::note_failure(int status, std::string what) {
  if (!failure_) read_failure({.what = std::move(what), .status = status});
  uncaught_ = true;
}

void JobReport::lose_host(const std::string& host) {
  if (!lost_) lost_ = {.hosts = {host}, .what = "is down or cut off"};
}

// A run can also fail before it has started.
void JobReport::end_run() { runs_ended_ = std::min(runs_ended_ + 1, runs_started_); }

void JobReport::forget_caught_failure() {
  if (may_be_caught()) failure_.reset();
}

// Only words at the start of a line count, since the ranks' lines can quote anything.
void JobReport::read_line(std::string_view line) {
  if (line.starts_with("a non-zero exit code") && line.ends_with("the job has been aborted."))
    aborting_ = true;
  if (line == "srun: forcing job termination") srun_terminated_ = true;
  // Only the first report counts: later ones are of ranks that the launcher itself has ended.
  if (lost_ || exited_) return;
  if (line.starts_with("[mpiexec@") && contains(line, "unrecognized argument")) {
    refused_ = true;
  } else if (line.starts_with("srun: ")) {
    read_srun_line(line);
  } else {
    read_mpirun_line(trimmed(line));
  }
}

void JobReport::read_mpirun_line(std::string_view line) {
  if (!line.starts_with("mpirun") && !line.starts_with("prterun")) {
    if (line.starts_with("Remote daemon:")) {
      lost_ = {.hosts = {word_after(line, " on node ")}, .what = "was lost"};
    } else if (line.find("RTE was unable to reliably start") <= 2 ||
               line.find("RTE daemon has unexpectedly failed") <= 5) {
      lost_ = {.what = "mpirun lost its connection to a host"};
    } else if (line.starts_with("Process name:") && line.ends_with(']')) {
      // "[[1234,1],2]", or in Open MPI 5 "[prterun-host-1234@1,2]".
      named_rank_ = number_after(line.substr(std::min(line.rfind(','), line.size())), ",");
    } else if (const auto code = number_after(line, "Exit code:"); code && named_rank_) {
      exited_ = {{*named_rank_}, {}, fmt::format("exited with status {}", *code), code};
    }
  } else if (contains(line, " noticed that process rank ")) {
    // Open MPI 5 wraps the line before the signal's number.
    const std::string_view signal = after(line, " exited on signal ");
    lost_ = {list_of(number_after(line, " rank ")),
             {word_after(line, " on node ")},
             signal.empty() ? "was killed by a signal"
                            : fmt::format("was killed by signal {}",
                                          signal.substr(0, signal.find_last_not_of('.') + 1))};
  } else if (contains(line, " has exited due to process rank ")) {
    exited_ = {list_of(number_after(line, " rank ")), {}, "left the job early"};
  } else if (contains(line, "Error: unknown option") ||
             contains(line, "unable to find the specified executable")) {
    refused_ = true;
  }
}

// "srun: error: n2: task 1: Killed", "srun: error: n2: tasks 2-3: Exited with exit code 1".
void JobReport::read_srun_line(std::string_view line) {
  const std::string_view error = after(line, "srun: error: ");
  if (line.starts_with("srun: unrecognized option") || line.starts_with("srun: invalid option")) {
    refused_ = true;
  } else if (error.starts_with("Node failure on ")) {
    lost_ = {.hosts = {word_after(error, " on ")}, .what = "was lost"};
  } else if (error.starts_with("task ") && contains(error, " launch failed")) {
    lost_ = {.ranks = list_of(number_after(error, "task ")), .what = "could not be started"};
  } else if (contains(error, ": task ") || contains(error, ": tasks ")) {
    Fault fault{list_of(number_after(error, ": task ")),
                {std::string(error.substr(0, error.find(':')))}};
    fault.status = number_after(error, "Exited with exit code ");
    fault.what = fault.status
                     ? fmt::format("exited with status {}", *fault.status)
                     : fmt::format("ended ({})", after(error.substr(error.rfind(':')), ":"));
    (fault.status ? exited_ : lost_) = std::move(fault);
  }
}

bool JobReport::all_ranks_ready() const {
  return started() || std::cmp_equal(hosts_.size(), placement_.ranks);
}

// A rank that exits with an error may only be passing on the job's failure, so that is the last
// resort, and none if the job has reported a failure that is no one's fault.
const std::optional<JobReport::Fault>& JobReport::best_account() const {
  if (failure_ && (failure_->names_someone() || failure_->status != 1)) return failure_;
  if (lost_) return lost_;
  return failure_ ? failure_ : exited_;
}

std::string JobReport::placed_host(int rank) const {
  for (const Host& host : placement_.hosts) {
    if (rank < host.slots) return host.name;
    rank -= host.slots;
  }
  return {};
}

// A host that was given by address or alias calls itself something else.
std::string JobReport::placed_name(const std::string& host) const {
  for (const Host& placed : placement_.hosts) {
    if (same_host(placed.name, host)) return placed.name;
  }
  std::set<std::string> candidates;
  for (const auto& [rank, name] : hosts_) {
    if (same_host(name, host)) candidates.insert(placed_host(rank));
  }
  return candidates.size() == 1 ? *candidates.begin() : "";
}

Ending JobReport::ending(std::optional<int> launcher_status) const {
  Ending ending{
      launcher_status.value_or(1), any_rank_ready(), started_step_, published_step_, {}, run_};
  // srun exits with the highest status, which is that of the ranks it killed.
  if (exited_ && exited_->status && ending.status != 0) ending.status = *exited_->status;
  // The launcher's status is then a number of its own, which must not be read as one of ours.
  if (lost_ && ending.status != 0 && ending.status < 128) ending.status = 1;
  const bool caught = may_be_caught() && (ending.status == 0 || ending.status == kExitStopped);
  if (failure_ && !caught) ending.status = *failure_->status;
  if (refused_ && ending.status != 0) ending.status = exit_status(ErrorCode::kInvalid);
  // A program may stop a run early, and then end well.
  if (stopped_ && !(own_stop_ && ending.status == 0)) ending.status = kExitStopped;

  const std::optional<Fault>& fault = best_account();
  if (!fault) return ending;
  std::set<std::string> blamed;
  for (const std::string& host : fault->hosts) blamed.insert(placed_name(host));
  blamed.erase("");
  if (blamed.empty()) {
    for (const int rank : fault->ranks) {
      const std::string name = hosts_.contains(rank) ? placed_name(hosts_.at(rank)) : "";
      blamed.insert(name.empty() ? placed_host(rank) : name);
    }
  }
  blamed.erase("");
  ending.blamed.assign(blamed.begin(), blamed.end());
  return ending;
}

std::string JobReport::cause() const {
  if (srun_terminated_)
    return "srun was sent TERM, and killed the ranks before they could save; stop a job with "
           "`scancel --batch --signal=TERM`";
  const std::optional<Fault>& fault = best_account();
  if (!fault) return {};
  if (&fault == &failure_ || !fault->names_someone()) return fault->what;
  std::string host = fault->hosts.empty() ? "" : fault->hosts[0];
  if (fault->ranks.empty()) return fmt::format("host {} {}", host, fault->what);
  const int rank = fault->ranks[0];
  if (host.empty()) host = hosts_.contains(rank) ? hosts_.at(rank) : placed_host(rank);
  return fmt::format("rank {}{} {}", rank, host.empty() ? "" : " (" + host + ")", fault->what);
}

}  // namespace stepwell::launch
