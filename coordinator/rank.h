#pragma once

#include <deque>

#include "coordinator/step_gate.h"

namespace stepwell {

// A rank's side of the protocol. Like Master, it owns no socket, thread or clock: its driver sends
// the messages that it returns, and waits where it says so. Every rank gets the same verdicts in
// the same order, so all number their saves alike without asking.
class Rank {
 public:
  // What start-up settled.
  struct Start {
    std::string owner;
    std::optional<std::int64_t> resumed_step{};
    int first_writer = 0;
    std::optional<std::int64_t> step{};  // if the state is newer than `resumed_step`'s checkpoint
  };

  struct Arrival {
    bool save = false;
    std::vector<to_rank::Decision> decisions;  // those for this step, in the order made
  };

  struct Save {
    to_master::SaveBegun begun;
    int writer = 0;  // the master's first choice
    bool follows_published = false;
    bool stuck = false;  // earlier shards are still being written, so these cannot be
  };

  // Returns the reply, if any. Witnesses, Elected and Inspect ask for I/O, and are for the driver.
  [[nodiscard]] std::optional<ToMaster> receive(ToRank message);

  [[nodiscard]] std::optional<std::string> take_round_answer();
  [[nodiscard]] const std::optional<Problem>& failure() const { return failure_; }
  [[nodiscard]] bool ended() const { return ended_; }

  void begin_training(Start start, std::int64_t save_every);

  // Nothing while the rank must wait for the master's decision. `took` is the last step's time.
  [[nodiscard]] std::optional<Arrival> arrive(std::int64_t step, Duration took);
  void leave_loop() {
    gate_.close();
    progress.loop = Progress::Loop::kFinished;
  }
  [[nodiscard]] bool stopping() const { return stopping_; }

  // Saves the current step. Only when no save is in flight, and that step is not published.
  [[nodiscard]] Save begin_save();
  void shards_written(std::int64_t number, ReplicaHashesByGroup hashes = {});

  // The step of the save in flight.
  [[nodiscard]] std::optional<std::int64_t> saving() const;
  [[nodiscard]] std::optional<std::int64_t> published_step() const { return published_step_; }

  // What went wrong with the newest save that has a verdict.
  [[nodiscard]] const std::optional<Problem>& save_problem() const { return save_problem_; }

  // After each failed try of the last save: why the job must fail, or nothing to try again.
  [[nodiscard]] std::optional<Problem> last_save_failed();

  // What the master hears in every beat. The driver keeps all but the step up to date.
  Progress progress;
  Pace pace;

 private:
  void take_verdict();

  Start start_;
  std::int64_t save_every_ = 0;
  std::optional<std::string> round_answer_;
  std::optional<Problem> failure_;
  bool ended_ = false;

  StepGate gate_;
  bool stopping_ = false;

  to_master::SaveBegun save_{.id = {.step = -1}};
  std::int64_t settled_ = 0;                   // the number of the newest verdict taken
  std::deque<to_rank::SaveVerdict> verdicts_;  // a save can be given up before this rank begins it
  std::optional<std::int64_t> writing_;
  ReplicaHashesByGroup replica_hashes_;  // of the newest shards
  std::optional<Problem> save_problem_;
  std::optional<std::int64_t> published_step_;
  int writer_ = 0;
  int last_save_failures_ = 0;
};

}  // namespace stepwell
