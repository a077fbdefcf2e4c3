#pragma once

#include <stepwell/run_options.h>

#include <memory>
#include <optional>

#include "coordinator/actions.h"
#include "coordinator/balancer.h"
#include "coordinator/membership.h"
#include "coordinator/saves.h"
#include "coordinator/stall_watch.h"

namespace stepwell {

struct MasterOptions {
  int ranks = 1;
  Timeouts timeouts{};
  CheckpointOptions checkpoint{};
  int lanes_to_balance = 0;
  std::optional<Duration> time_limit{};  // by which the job must have saved and stopped
};

// What start-up found out.
struct TrainingSetup {
  std::vector<int> writers;  // the ranks that reach the run's storage
  std::int64_t writer_turn = 0;
  Duration since_save{0};  // after a regroup
};

// All of the master's decisions. Events and the time go in, and actions come out; it owns no
// socket, thread or clock. Each rank's messages arrive once and in order. Call `tick` every pulse
// interval.
class Master {
 public:
  Master(const MasterOptions& options, Instant now);
  Master(const Master&) = delete;
  Master& operator=(const Master&) = delete;

  void joined(int rank, std::string host, Instant now);
  void left(int rank, const std::string& reason, Instant now);
  void receive(int rank, ToMaster message, Instant now);

  // For a rank with no whole message lately: whether bytes still arrive, and whether its host's
  // kernel still acknowledges ours.
  void observe_link(int rank, bool receiving, bool host_answers, Instant now);

  void begin_training(TrainingSetup setup, Instant now);

  // The outcome of action::Abandon; `writer` if the attempt was published after all.
  void abandoned(std::int64_t number, std::optional<int> writer, Instant now);

  // A failure that the driver found, such as the loss of the run to another job.
  void fail(Problem problem, Instant now);

  // The job is over, and ranks may leave. False if it has failed first.
  bool complete();

  void tick(Instant now);

  // Asks all ranks for their stacks. Within a few seconds that gives action::Inspected.
  void inspect(Instant /*now*/) { stalls_.inspect(); }

  [[nodiscard]] Actions take_actions() { return std::exchange(out_, {}); }
  [[nodiscard]] const Membership& members() const { return members_; }
  [[nodiscard]] bool healthy(int rank) const { return members_.healthy(rank, now_); }
  [[nodiscard]] std::optional<SaveStatus> save_status() const;

  // It stays set once it has ended the job.
  [[nodiscard]] std::optional<Stall> stall() const { return stalls_.stall(now_); }

 private:
  enum class Phase { kRunning, kDraining, kOver };
  enum class Stop { kNo, kWanted, kAgreed };

  struct Ballot {
    int promises = 0;
    std::int64_t step = 0;
    bool rank_has_ended = false;
  };

  void on(int rank, to_master::Beat message);
  void on(int rank, to_master::RoundPart message);
  void on(int rank, to_master::Promise message);
  void on(int rank, const to_master::StopRequest& message);
  void on(int rank, to_master::Failure message);
  void on(int rank, to_master::Inspection message);
  void on(int rank, const to_master::SaveBegun& message);
  void on(int rank, to_master::ShardsWritten message);
  void on(int rank, const to_master::ReplicaHashes& message);
  void on(int rank, const to_master::PublishResult& message);

  void begin_failing(Problem problem, bool let_save_finish);
  void want_stop(const std::string& reason);
  void decide();
  void schedule_snapshot();
  void advance();

  MasterOptions options_;
  AwakeTime awake_;
  Instant began_;
  Instant now_;  // awake time
  Actions out_;
  Membership members_;
  StallWatch stalls_;
  std::unique_ptr<Saves> saves_;
  std::optional<Balancer> balancer_;

  std::vector<std::string> round_;
  int round_parts_ = 0;

  std::optional<Ballot> ballot_;
  std::int64_t decided_step_ = 0;
  bool loop_has_ended_ = false;
  Stop stop_ = Stop::kNo;
  std::optional<Balancer::Move> move_;
  Duration recent_step_{0};
  Instant snapshot_due_ = Instant::max();

  Phase phase_ = Phase::kRunning;
  Problem failure_;
  Instant drain_deadline_;
};

}  // namespace stepwell
