#pragma once

#include "coordinator/rank.h"
#include "storage/run/log/run_log.h"
#include "tests/simulator/weights.h"
#include "tests/simulator/world.h"
#include "worker/task_thread.h"

namespace stepwell::sim {

class Job;

// Drives the real Rank as worker/ does, without sockets, collectives or real tensors.
class Rank {
 public:
  Rank(World& world, Job& job, Process& process, int number, int ranks);

  [[nodiscard]] Process& process() const { return process_; }
  [[nodiscard]] const Env& env() const { return env_; }
  [[nodiscard]] const std::shared_ptr<Store>& store() const { return store_; }

  void connect(const std::string& run_id, const stepwell::Rank::Start& start);
  void receive(ToRank message);

 private:
  void main();
  void train();
  void arrive(std::int64_t step);
  void save();
  [[nodiscard]] bool settle();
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
  std::string run_id_;
  stepwell::Rank protocol_;
  std::optional<TaskThread> shard_thread_;
  std::optional<TaskThread> writer_thread_;
  std::optional<RunLog> writer_log_;

  int silent_beats_ = 0;
  std::size_t decisions_ = 0;
};

}  // namespace stepwell::sim
