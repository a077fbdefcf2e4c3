#include "launch/job.h"

#include "base/env.h"
#include "base/machine.h"

namespace stepwell::launch {
namespace {

using namespace std::chrono_literals;

// For a failed job to end by itself, and print its last words.
constexpr Duration kFailurePatience = 1s;
// A program that outlives a run's failure for so long has caught it.
constexpr Duration kCaughtAfter = 10s;
// Open MPI 4.1 now and then deadlocks once it has ended the ranks of a job that it aborts.
constexpr Duration kAbortPatience = 10s;
// For the launcher to end the ranks on other hosts, which only it can reach.
constexpr Duration kKillPatience = 1s;
// A command that has sent no event by now is taken to be one that never will.
constexpr Duration kEventPatience = 5s;

Variables with_token(Variables variables, const std::string& token) {
  variables[kTokenVariable] = token;
  return variables;
}

// Ranks on a second host would report the loss of the first. A lone host's is left to the
// keep-alives of mpirun's connection, which by default take eight minutes.
Invocation watching_a_lone_host(Invocation job, const Placement& placement, Duration limit) {
  if (placement.hosts.size() != 1) return job;
  constexpr int kProbes = 4;
  const auto gap = std::chrono::ceil<std::chrono::seconds>(limit / (kProbes + 1)).count();
  for (const char* prefix : {"OMPI_MCA_oob_tcp_keepalive_", "PRTE_MCA_oob_tcp_keepalive_"}) {
    for (const auto& [setting, value] :
         std::map<std::string, std::int64_t>{{"time", gap}, {"intvl", gap}, {"probes", kProbes}}) {
      const std::string name = prefix + setting;
      if (!environment_variable(name.c_str())) job.environment[name] = std::to_string(value);
    }
  }
  return job;
}

// How long `condition` has held without a break; zero if it does not.
Duration held_for(bool condition, std::optional<SteadyClock::time_point>& since) {
  const SteadyClock::time_point now = SteadyClock::now();
  since = condition ? std::optional(since.value_or(now)) : std::nullopt;
  return now - since.value_or(now);
}

}  // namespace

Job::Job(const LaunchPlan& plan, const Placement& placement, Variables exported, StopRequest& stop,
         Console& console, Child::Input input)
    : plan_(plan),
      stop_(stop),
      console_(console),
      token_(Env::system().random_hex(kTokenDigits)),
      launcher_(watching_a_lone_host(
                    plan.launcher.job(placement, with_token(std::move(exported), token_)),
                    placement, plan.host_timeout),
                std::bind_front(&Job::relay, this),
                // What is left of the job may hold the pipes open.
                {.input = input, .drain = 0s, .wake = stop.descriptor()}),
      filters_{EventFilter(token_), EventFilter(token_)},
      report_(placement) {}

Ending Job::run(const std::function<void()>& while_training) {
  began_ = SteadyClock::now();
  while (launcher_.advance()) {
    stop_.wait(0s);
    reap_orphans([&](pid_t pid) { return launcher_.child().owns(pid); });
    if (killing_) continue;
    if (held_for(report_.may_be_caught(), catchable_since_) > kCaughtAfter)
      report_.forget_caught_failure();
    must_be_killed() ? kill() : pass_stop_on();
    const bool training = report_.training() && !report_.failed() && !killing_;
    if (while_training && training && !stop_.requested()) while_training();
  }
  stop_.wait(0s);
  console_.pass_on(STDOUT_FILENO, filters_[0].finish());
  console_.pass_on(STDERR_FILENO, filters_[1].finish());
  return report_.ending(killing_ ? std::nullopt : launcher_.child().status());
}

std::string Job::abandon() {
  constexpr std::size_t kShown = 2000;
  unheard_.emplace();
  kill();
  while (launcher_.advance()) {
  }
  return unheard_->substr(unheard_->size() - std::min(unheard_->size(), kShown));
}

void Job::relay(int stream, std::string_view bytes) {
  const bool errors = stream == STDERR_FILENO;
  if (unheard_) {
    if (errors) *unheard_ += bytes;
    return;
  }
  // The launcher's complaints about a start that is only made again.
  if (killing_ && report_.asks_for_elastic()) return;
  const EventFilter::Output output = filters_[errors ? 1 : 0].feed(bytes);
  console_.pass_on(stream, output.text);
  // The deaths that we cause are no one's fault.
  if (killing_) return;
  for (const std::string& event : output.events) {
    report_.read_event(event);
    if (!report_.may_be_caught()) catchable_since_.reset();
  }
  if (!errors) return;
  for (const std::string& line : output.lines) report_.read_line(line);
}

// The signal kills a rank that does not catch it yet, so it is held until all say that they do.
void Job::pass_stop_on() {
  if (!stop_.requested()) return;
  if (!std::exchange(announced_stop_, true)) {
    console_.log().info("asking all ranks to save and stop{}",
                        stop_.interrupted() ? "; press Ctrl-C again to stop at once" : "");
  }
  const bool mute = !report_.any_rank_ready() && SteadyClock::now() - began_ > kEventPatience;
  // A run that is in its last save takes no notice, so each later one is asked again.
  const int run = std::max(report_.runs_started(), 1);
  const bool due = report_.all_ranks_ready() ? std::exchange(signalled_run_, run) != run
                                             : mute && !std::exchange(signalled_blindly_, true);
  if (due) launcher_.child().signal(plan_.rank_signal());
}

bool Job::must_be_killed() {
  if (stop_.urgent() || report_.asks_for_elastic()) return true;
  if (held_for(stop_.requested() || report_.stopped(), stopping_since_) > plan_.stop_timeout) {
    console_.log().error("the job has not stopped within {} (--stop-timeout), so it is killed",
                         format_duration(plan_.stop_timeout));
    return true;
  }
  return held_for(report_.aborting(), aborting_since_) > kAbortPatience ||
         held_for(report_.failed(), failed_since_) > kFailurePatience;
}

void Job::kill() {
  killing_ = true;
  // It is waiting for a host that will never answer, and TERM would only make it crash.
  if (report_.aborting()) return launcher_.stop(SIGKILL, 0s, Supervisor::Reach::kGroup);
  launcher_.stop(SIGTERM, kKillPatience, Supervisor::Reach::kCommandFirst);
}

}  // namespace stepwell::launch
