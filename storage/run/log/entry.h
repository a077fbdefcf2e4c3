#pragma once

#include <stepwell/keep.h>

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/checkpoint_id.h"

// The changes that a run's log can record.
namespace stepwell::entry {

// Enough to tell later whether a job's master process is known to be gone.
struct Process {
  std::string host;
  std::string boot_id;
  std::string pid_namespace;
  std::int64_t pid = 0;
  std::int64_t start_ticks = 0;
  std::string slurm_cluster;
  std::string slurm_job;
  int slurm_restarts = 0;

  // "process 4711 on node07, Slurm job 1234".
  [[nodiscard]] std::string str() const {
    return "process " + std::to_string(pid) + " on " + host +
           (slurm_job.empty() ? "" : ", Slurm job " + slurm_job);
  }
};

struct Claim {
  std::string owner;
  Process process;
  int ranks = 1;
  Duration beat_interval{0};
  Duration owner_timeout{0};
  Settings identity;
  Keep keep;
  std::vector<std::string> side_files;  // names, so that collection knows them as stepwell's

  // Set when `cp` holds the run, under the token of the job whose checkpoints it brings: where they
  // come from. Only such a claim can be made again with the same token, and only by another copy.
  std::string copy_of{};
};

// Every checkpoint published after `checkpoint` is passed over.
struct Resume {
  std::string owner;
  std::optional<CheckpointId> checkpoint;  // nothing if the job starts from another run's weights
  Settings reasons;                        // by id, for those passed over
  std::string from;                        // what the user asked to start from, if anything
};

struct Publish {
  CheckpointId id;
  std::string manifest_hash;  // tagged
  std::uint64_t bytes = 0;
  int ranks = 1;
  int writer = 0;
  Metrics metrics;
  std::vector<std::string> uses;  // its files that lie in other checkpoints' folders
  std::vector<std::string> side_files;
};

struct Abandon {
  CheckpointId id;
  std::string reason;
};

struct Retire {
  std::string owner;  // empty when `gc` collects
  std::vector<CheckpointId> ids;
  Settings unscored;  // by id: the evaluators that never scored it
};

struct Finish {
  enum class Outcome { kCompleted, kStopped, kFailed };

  std::string owner;
  Outcome outcome = Outcome::kFailed;
  std::int64_t step = 0;
  std::string message;
};

struct Register {
  std::string name;
  bool latest_only = false;
};

struct Unregister {
  std::string name;
};

struct Pin {
  std::string pin;
  CheckpointId id;
  std::string reader;
  Duration timeout{0};

  // Set by a follower that takes the checkpoint to score it: no other of that name may meanwhile.
  std::string evaluator{};
  Process process{};
};

struct Unpin {
  std::string pin;
  bool lapsed = false;
};

struct Score {
  std::string name;
  CheckpointId id;
  Metrics metrics;
};

using Change = std::variant<Claim, Resume, Publish, Abandon, Retire, Finish, Register, Unregister,
                            Pin, Unpin, Score>;

}  // namespace stepwell::entry
