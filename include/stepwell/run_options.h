#pragma once

#include <stepwell/keep.h>
#include <stepwell/logging.h>
#include <stepwell/tensor.h>
#include <stepwell/text.h>

#include <csignal>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace stepwell {

struct CheckpointOptions {
  std::int64_t every_steps = 0;  // 0: not by step number
  Duration every_time{0};        // 0: not by time
  int shards = 0;                // how many ranks write replicated tensors; 0 for all
  int max_failures = 5;          // this many failed saves in a row end the job
  Duration retry_after = std::chrono::seconds(30);  // after a failed save; doubles each time
  bool compare_all = false;  // compare every replicated byte across ranks, not a sample

  // The most bytes that a rank's snapshot may take; 0 for no limit. A larger share is written
  // straight from the tensors, and training waits for that.
  std::uint64_t memory = 0;

  // Tensors that have not changed are not written again, but taken from the checkpoint this many
  // back. So this many checkpoints in a row have no bytes in common. 0 always writes everything.
  int copies = 2;

  // Under `stepwell launch`: how often to snapshot into memory that outlives the ranks, from which
  // a restart then goes on. Both 0: never.
  std::int64_t in_memory_steps = 0;
  Duration in_memory_time{0};
};

struct Timeouts {
  Duration rank = std::chrono::seconds(60);    // to name a rank that is silent or holds others up
  Duration owner = std::chrono::seconds(30);   // before a silent owner of the run is replaced
  Duration start = std::chrono::minutes(30);   // for each stage of start-up, restoring included
  Duration save = std::chrono::minutes(30);    // for all shards of one checkpoint to land
  Duration writer = std::chrono::seconds(90);  // before an elected writer is replaced

  // Ends a job in which no step ends for this long, outside declared work. With 0, a stall ends it
  // only just before PyTorch's own timeout would.
  Duration step{0};
};

enum class Reduce {
  kExact,  // one fixed order of additions: the same bits at any rank count
  kFast,   // the library's allreduce and a single buffer
};

// What carries gradients between GPUs.
enum class GpuTransport {
  kNccl,  // needs a GPU for each rank; also serves a group made from a broadcast
  kMpi,   // through host memory: slower, but ranks may share a GPU
};

struct GradientOptions {
  std::size_t count = 0;  // floats in one lane's gradient; 0 if stepwell does not sum gradients
  int lanes = 8;          // micro-batches in a step; part of what the run remembers
  Reduce reduce = Reduce::kExact;
  bool rebalance = true;  // move lanes off slow ranks
  bool clear = true;      // false spares the clearing, if the caller obeys Lane::accumulate

  // Where the lanes' buffers and their sum are. The other two matter only on a GPU.
  Device device{};
  DType dtype = DType::kF32;  // of a lane's gradient: also kBF16 or kF16. The sum is always kF32
  GpuTransport transport = GpuTransport::kNccl;

  // Every so many steps, another rank computes one lane again, and the bits are compared before the
  // sum is returned. `next_lane` then hands out lanes that the sum leaves out. 0: never.
  std::int64_t audit_steps = 0;

  // For the exact sum on CPUs: it takes fewer buffers, and overlaps all its traffic with the
  // backward pass. Add to each value of a lane only once. There is then no sliced update.
  bool in_place = false;
};

// One micro-batch for this rank to compute.
struct Lane {
  int index = 0;
  std::span<float> gradient;  // add this lane's gradient here; it is on GradientOptions::device

  // Matters only with GradientOptions::clear off: if false, `gradient` holds stale values and
  // every element must be overwritten.
  bool accumulate = true;

  // The same buffer, as values of GradientOptions::dtype. Unless that is kF32, `gradient` is empty.
  void* data = nullptr;
};

struct RunOptions {
  std::string location;    // a folder, s3://bucket/prefix or gs://bucket/prefix
  std::int64_t steps = 0;  // the step at which training is complete; 0 if unknown
  CheckpointOptions checkpoint{};
  Keep keep{};
  Timeouts timeouts{};
  GradientOptions gradients{};

  // All three must be equal on every rank. The run also remembers `identity` (model, data,
  // optimizer, seed), and refuses a later job with another one unless `allow_change` is set.
  Settings identity{};
  Settings config{};
  Settings versions{};
  bool allow_change = false;

  bool takeover = false;  // displace a live owner

  // A requeued or restarted job that finds no run refuses to start one, since its storage may be
  // missing. Set this in a program that goes through several runs, and may not have reached this
  // one.
  bool may_be_new_after_restart = false;

  // A checkpoint of this run (latest, best, a step or an id) to roll back to; or another run, or a
  // checkpoint folder in it, whose model tensors a new run starts from.
  std::string from{};

  // Any of these makes all ranks save one agreed step and stop. So does Slurm's time limit.
  // STEPWELL_STOP_SIGNAL, which `stepwell launch` sets, adds a signal.
  std::vector<int> stop_signals{SIGUSR1, SIGTERM};
  Duration max_time{0};  // 0: no limit

  // After the job has failed, end this process if the training thread does not come back to
  // stepwell to receive the error, as when it is blocked in a collective.
  bool exit_when_stuck = true;

  // Polled in waits, from any thread. True fails the job with kInterrupted.
  std::function<bool()> interrupted{};

  LogSink log{};

  // For a job that trains by lanes under `stepwell launch`: go on without a lost rank, and take
  // ranks back in. The group's rank and size then change, and a step's lanes can be handed out
  // again.
  bool elastic = false;
};

}  // namespace stepwell
