#pragma once

#include <map>

#include "coordinator/step_gate.h"
#include "storage/run/log/run_log.h"
#include "tests/simulator/weights.h"
#include "tests/simulator/world.h"
#include "worker/task_thread.h"

namespace stepwell::sim {

class Job;

// What Run, Saver and RankLink do on one rank, without sockets, collectives or real tensors.
class Rank {
 public:
  struct Destination {
    std::string run_id;
    std::string owner;
    std::optional<std::int64_t> resumed_step{};
  };

  Rank(World& world, Job& job, Process& process, int number, int ranks);

  [[nodiscard]] Process& process() const { return process_; }
  [[nodiscard]] const Env& env() const { return env_; }
  [[nodiscard]] const std::shared_ptr<Store>& store() const { return store_; }

  void connect(const Destination& destination) { destination_ = destination; }
  void receive(ToRank message);

 private:
  void main();
  void train();
  void arrive(std::int64_t step);
  void save();
  void settle();
  void write_shard(std::int64_t number, const CheckpointId& id);
  void publish(to_rank::Elected elected);
  void beat();

  World& world_;
  Job& job_;
  Process& process_;
  int number_;
  Env env_;
  std::shared_ptr<Store> store_;
  Shard shard_;
  Destination destination_;
  std::optional<TaskThread> shard_thread_;
  std::optional<TaskThread> writer_thread_;
  std::optional<RunLog> writer_log_;

  bool started_ = false;
  int silent_beats_ = 0;
  StepGate gate_;
  std::int64_t step_ = 0;
  std::size_t decisions_ = 0;
  bool stopping_ = false;

  std::int64_t save_number_ = 0;
  CheckpointId id_;
  bool in_flight_ = false;
  bool writing_ = false;
  std::optional<std::int64_t> published_step_;
  std::map<std::int64_t, bool> verdicts_;
};

}  // namespace stepwell::sim
