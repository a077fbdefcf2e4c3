#include <fmt/ranges.h>
#include <stepwell/error.h>

#include <set>

#include "base/machine.h"
#include "base/words.h"
#include "launch/elastic/elastic_job.h"
#include "launch/job.h"
#include "launch/memory/snapshots.h"
#include "launch/orphans.h"
#include "launch/standby.h"

namespace stepwell::launch {
namespace {

class Launch {
 public:
  explicit Launch(LaunchPlan plan)
      : plan_(std::move(plan)), stop_(plan_.stop_signal), policy_(plan_.restarts) {}

  int run() {
    const int status = start_until_done();
    standby_.dismiss();
    clear_leftovers();
    for (const std::string& snapshot : snapshots_.describe_kept()) {
      console_.log().warn("the snapshot of {} goes now; the next job resumes from storage",
                          snapshot);
    }
    return status;
  }

 private:
  int start_until_done() {
    for (;;) {
      const std::optional<Placement> placement = place();
      if (stop_.requested()) return stopped_idle();
      const Ending ending = placement ? start(*placement) : Ending{};
      if (stop_.urgent()) return 128 + SIGINT;
      if (std::exchange(turned_elastic_, false)) continue;
      if (stop_.requested()) return ending.status;

      const RestartPolicy::Decision decision =
          policy_.decide(ending, SteadyClock::now().time_since_epoch());
      if (!decision.restart_after) {
        if (!decision.reason.empty()) console_.log().error("not restarting: {}", decision.reason);
        return ending.status;
      }
      pause_before_restart(*decision.restart_after);
    }
  }

  int stopped_idle() {
    console_.log().info("stopped on request, while no rank was running");
    return kExitStopped;
  }

  void pause_before_restart(Duration delay) {
    const std::optional<int> most = plan_.restarts.max_restarts;
    console_.log().info("restart {}{} {}", policy_.restarts(),
                        most ? fmt::format(" of {}", *most) : "",
                        delay == Duration(0) ? "now" : "in " + format_duration(delay));
    const auto until = SteadyClock::now() + delay;
    do {
      stop_.wait(until - SteadyClock::now());
    } while (!stop_.requested() && SteadyClock::now() < until);
  }

  // Nothing if a host that the job cannot do without is unreachable.
  std::optional<Placement> place() {
    std::set<std::string> tried;
    std::set<std::string> down;
    for (;;) {
      Placement placement = policy_.placement();
      std::vector<std::string> untried;
      for (const Host& host : placement.hosts) {
        if (down.contains(host.name)) {
          console_.log().error("without {} there is no room for {} (--min-ranks)", host.name,
                               count_of(plan_.restarts.min_ranks, "rank"));
          // After an outage of the whole network, the job must not go on with the fewest ranks.
          policy_.forget_unreachable();
          return std::nullopt;
        }
        if (host.name != "localhost" && tried.insert(host.name).second)
          untried.push_back(host.name);
      }
      // Slurm watches its nodes itself.
      if (untried.empty() || plan_.hosts_are_slurms) return placement;
      for (const auto& [host, reason] : find_unreachable(plan_, untried, stop_)) {
        console_.log().warn("cannot start a process on {}: {}", host, reason);
        policy_.mark_unreachable(host);
        down.insert(host);
      }
      clear_leftovers();
    }
  }

  Ending start(const Placement& placement) {
    if (std::exchange(left_out_, placement.left_out) != placement.left_out) {
      console_.log().warn("leaving out {}; going on with {}", fmt::join(left_out_, ", "),
                          count_of(placement.ranks, "rank"));
    }
    auto [ending, report] = plan_.elastic ? run_elastic_job(placement) : run_job(placement);
    ending.published_step = std::max(ending.published_step, snapshots_.newest_step(ending.run));
    clear_leftovers();
    if (report.asks_for_elastic() && !plan_.elastic) {
      turn_elastic();
      return ending;
    }

    if (stop_.urgent()) {
      console_.log().warn("stopped at once; work since the last checkpoint is lost");
    } else if (stop_.requested() && ending.status > 128 && !report.training()) {
      console_.log().info("the stop signal ended the job, which had {}",
                          report.started() ? "no run under way" : "not reported any training");
      ending.status = kExitStopped;
    } else if (ending.status != 0 && ending.status != kExitStopped) {
      const std::string cause = report.cause();
      console_.log().error("the job failed{}", cause.empty()
                                                   ? " with " + describe_status(ending.status)
                                                   : ": " + cause);
      // A launcher's 128 + signal would read as if `launch` itself had been killed.
      if (ending.status > 128) ending.status = 1;
    }
    return ending;
  }

  std::pair<Ending, JobReport> run_elastic_job(const Placement& placement) {
    ElasticJob job(plan_, placement, exported(), policy_, stop_, console_);
    return {job.run(), job.report()};
  }

  std::pair<Ending, JobReport> run_job(const Placement& placement) {
    const Variables variables = exported();
    std::unique_ptr<Job> job = standby_.release(placement, variables);
    if (!job) job = std::make_unique<Job>(plan_, placement, variables, stop_, console_);
    (void)snapshots_.take_vanished_hosts();
    const auto while_training = [&] {
      // With a second host, the ranks there would say so themselves.
      if (placement.hosts.size() == 1 &&
          snapshots_.take_vanished_hosts().contains(placement.hosts[0].name)) {
        job->lose_host(placement.hosts[0].name);
      }
      if (plan_.standby) standby_.keep_ready(placement, [&] { return exported(); });
    };
    return {job->run(while_training), job->report()};
  }

  void turn_elastic() {
    standby_.dismiss();
    console_.log().info("the job is elastic, so it starts again as one; --elastic spares this");
    make_elastic(plan_);
    policy_.change(plan_.restarts);
    turned_elastic_ = true;
  }

  void clear_leftovers() {
    for (const pid_t pid : orphans_.kill_all()) {
      console_.log().warn("process {} of the job does not end; it may be stuck in a driver", pid);
    }
  }

  Variables exported() {
    const bool bar = isatty(STDERR_FILENO) != 0 && environment_variable("TERM") != "dumb" &&
                     plan_.launcher.kind != Launcher::Kind::kSrun;  // srun passes on whole lines
    Variables variables{
        {"STEPWELL_RESTART_COUNT", std::to_string(policy_.restarts())},
        {kLaunchLinkVariable, switchboard_.link()},
        {"STEPWELL_STOP_SIGNAL", plan_.rank_signal() == SIGUSR2 ? "USR2" : "USR1"},
        {"STEPWELL_PROGRESS",
         environment_variable("STEPWELL_PROGRESS").value_or(bar ? "bar" : "plain")}};
    // A restart that finds no run, as on another host's disk, must not begin from scratch.
    if (policy_.saw_checkpoint()) variables["STEPWELL_EXPECT_RUN"] = "1";
    if (const std::string end = slurm_end_time(); !end.empty()) {
      variables["SLURM_JOB_END_TIME"] = end;
    }
    return variables;
  }

  // Slurm 22.05 does not set the variable.
  std::string slurm_end_time() {
    std::string given = environment_variable("SLURM_JOB_END_TIME").value_or("");
    if (!given.empty() || !environment_variable("SLURM_JOB_ID")) return given;
    try {
      return ask_slurm_for_end_time();
    } catch (const Error& error) {
      console_.log().warn("the ranks will not know Slurm's time limit: {}", error.what());
      return {};
    }
  }

  LaunchPlan plan_;
  StopRequest stop_;
  Orphans orphans_;
  Console console_;
  RestartPolicy policy_;
  std::vector<std::string> left_out_;
  bool turned_elastic_ = false;
  Switchboard switchboard_{plan_};
  Snapshots snapshots_{plan_, switchboard_};
  Standby standby_{plan_, switchboard_, stop_, console_};
};

}  // namespace

int run(LaunchPlan plan) { return Launch(std::move(plan)).run(); }

}  // namespace stepwell::launch
