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
  [[nodiscard]] const stepwell::Rank& protocol() const { return protocol_; }
  [[nodiscard]] bool has_left() const { return has_left_; }

  void connect(const std::string& run_id, const stepwell::Rank::Start& start);
  void receive(ToRank message);

  // The training thread of a job that is not elastic.
  void main();

  // Its parts, for an elastic one. They throw once the generation has ended.
  void start();
  void arrive(std::int64_t step, bool must_save = false);
  void save();
  void save_last();
  void disband();
  void await(const std::function<bool()>& ready);

  // The first problem counts.
  void end_generation(const Problem& problem);
  void lose_master();
  [[nodiscard]] const std::optional<Problem>& problem() const { return problem_; }
  void leave();

 private:
  void train();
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

  std::optional<Problem> problem_;  // only in an elastic job
  bool has_left_ = false;
  int silent_beats_ = 0;
  std::size_t decisions_ = 0;
};

}  // namespace stepwell::sim
