#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "launch/restart_policy.h"

namespace stepwell::launch {

// What one start of a job has said about itself: its ranks' events, and mpirun's or srun's words.
class JobReport {
 public:
  explicit JobReport(Placement placement) : placement_(std::move(placement)) {}

  // Ignores what it does not understand, since a newer library may say more.
  void read_event(std::string_view json);
  void read_line(std::string_view line);
  void lose_host(const std::string& host);

  // For an end that `launch` itself has seen. A rank's own account is preferred.
  void note_failure(int status, std::string what);

  // A rank has found that it is elastic, and waits to be started that way.
  [[nodiscard]] bool asks_for_elastic() const { return asks_for_elastic_; }

  [[nodiscard]] bool any_rank_ready() const { return !hosts_.empty() || started(); }
  [[nodiscard]] bool all_ranks_ready() const;  // to catch stop signals
  [[nodiscard]] int runs_started() const { return runs_started_; }
  [[nodiscard]] bool started() const { return runs_started_ > 0; }
  [[nodiscard]] bool training() const { return runs_started_ > runs_ended_; }

  // The last run has stopped, and the program has nothing more to do.
  [[nodiscard]] bool stopped() const { return stopped_ && (!outlives_stop_ || exiting_); }

  // A rank or the launcher has said that the job cannot go on.
  [[nodiscard]] bool failed() const { return lost_ || (failure_ && !may_be_caught()); }

  // A run has failed, but the program may catch that and go on.
  [[nodiscard]] bool may_be_caught() const { return failure_ && failure_->catchable && !uncaught_; }

  // The program has gone on, so such a failure says nothing about how the job ends.
  void forget_caught_failure();

  // mpirun has already told all hosts to kill their ranks.
  [[nodiscard]] bool aborting() const { return aborting_; }

  // `launcher_status` is empty if the launcher had to be killed.
  [[nodiscard]] Ending ending(std::optional<int> launcher_status) const;

  // For people; empty if no one named a cause.
  [[nodiscard]] std::string cause() const;

 private:
  struct Fault {
    std::vector<int> ranks{};
    std::vector<std::string> hosts{};
    std::string what{};
    std::optional<int> status{};
    bool catchable = false;

    [[nodiscard]] bool names_someone() const { return !ranks.empty() || !hosts.empty(); }
  };

  void read_failure(Fault fault);
  void end_run();
  void read_mpirun_line(std::string_view line);
  void read_srun_line(std::string_view line);
  [[nodiscard]] const std::optional<Fault>& best_account() const;
  [[nodiscard]] std::string placed_host(int rank) const;
  [[nodiscard]] std::string placed_name(const std::string& host) const;

  Placement placement_;
  std::map<int, std::string> hosts_;  // by rank, as each calls its own
  std::string run_;  // whose steps these are: the last to publish, or else to start
  std::optional<std::int64_t> started_step_;
  std::optional<std::int64_t> published_step_;
  int runs_started_ = 0;
  int runs_ended_ = 0;
  bool stopped_ = false;
  bool outlives_stop_ = false;
  bool stop_asked_ = false;  // by the program, of the run under way
  bool own_stop_ = false;    // of the last run that ended
  bool srun_terminated_ = false;
  bool exiting_ = false;   // a rank's main thread has ended, and its process hangs
  bool uncaught_ = false;  // it ended by an exception
  bool aborting_ = false;
  bool asks_for_elastic_ = false;
  bool refused_ = false;          // the launcher could not use its command line
  std::optional<Fault> failure_;  // as a rank reported it
  std::optional<Fault> lost_;     // a rank killed or a host lost, as the launcher reported it
  std::optional<Fault> exited_;   // the first rank to exit with an error, likewise
  std::optional<int> named_rank_;
};

}  // namespace stepwell::launch
