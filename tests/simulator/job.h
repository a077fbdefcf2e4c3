#pragma once

#include <stepwell/run_options.h>

#include "coordinator/master.h"
#include "coordinator/regroup_messages.h"
#include "tests/simulator/rank.h"
#include "worker/control/owner_duties.h"
#include "worker/startup/starting_point.h"

namespace stepwell::sim {

// One launch of the training program, or one generation of an elastic one: its ranks, the network
// between them, and on rank 0 the master with the part of MasterLink and of start-up that drives
// it.
class Job {
 public:
  Job(World& world, RunOptions options, int ranks, const std::string& name);

  // The members drive the ranks themselves.
  Job(World& world, RunOptions options, const std::vector<Process*>& members, to_member::Plan plan);

  [[nodiscard]] const RunOptions& options() const { return options_; }
  [[nodiscard]] int size() const { return static_cast<int>(ranks_.size()); }
  [[nodiscard]] Rank& rank(int number) { return *ranks_[static_cast<std::size_t>(number)]; }
  [[nodiscard]] bool running() const { return ranks_.front()->process().alive; }
  [[nodiscard]] Duration pulse_interval() const { return options_.timeouts.rank / 6; }

  // Holds back all messages between a rank and the master for a while.
  void cut_link(int number, Duration duration);

  void send(int from, const ToMaster& message);

  // For rank 0's training thread.
  void start_master();
  void open_run();
  void finish(bool completed, std::int64_t step);
  void disband();

  // A rank has died, or has left an elastic job's generation.
  void hang_up(int number);

  // For an elastic job's data links: every rank's value, once it has arrived at this one.
  [[nodiscard]] std::vector<std::uint64_t> all_gather(int number, std::uint64_t value);

  // Stands for the step's collective. Some programs have none, and their ranks drift apart.
  void meet(int number, std::int64_t step);

  // A rank has acted on the job's `decision`th decision.
  void acted(std::size_t decision, std::int64_t step);

 private:
  struct Link {
    Instant up;  // when the last message to the master arrives
    Instant down;
    std::int64_t met_at = 0;
    std::size_t gathers = 0;
    std::map<std::size_t, std::map<int, std::uint64_t>> gathered;  // by gather, and then by rank
  };

  void carry(Instant& last_arrival, int from, int to, std::function<void()> arrive);
  void send(int to, const ToRank& message);
  void broadcast(const ToRank& message);
  void on_master(std::function<void()> event);
  void tick();
  [[nodiscard]] stepwell::Rank::Start restore(StartingPoint& start, RunLog& log,
                                              const std::string& owner);
  [[nodiscard]] std::string load(const CheckpointId& id, const std::string& manifest_hash);
  [[nodiscard]] Instant now() const { return ranks_.front()->env().clock->now(); }

  void perform_actions();
  void perform(action::Send& action) { send(action.rank, action.message); }
  void perform(action::Broadcast& action) { broadcast(action.message); }
  void perform(action::Log& action);
  void perform(action::RoundComplete& /*action*/) {}
  void perform(action::Abandon& action);
  void perform(action::Settled& action);
  void perform(action::Fail& action);
  void perform(action::Close& action);
  void perform(action::Inspected& /*action*/) {}

  World& world_;
  RunOptions options_;
  to_member::Plan plan_;
  bool has_collective_ = false;
  std::vector<std::unique_ptr<Rank>> ranks_;
  std::vector<Link> links_;
  std::optional<Master> master_;
  std::optional<OwnerDuties> duties_;
  std::map<std::size_t, std::int64_t> acted_at_;
};

}  // namespace stepwell::sim
