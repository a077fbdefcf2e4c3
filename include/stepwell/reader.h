#pragma once

#include <stepwell/error.h>
#include <stepwell/keep.h>
#include <stepwell/logging.h>
#include <stepwell/tensor.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace stepwell {

struct CheckpointInfo {
  std::string id;
  std::int64_t step = 0;
  std::string path;  // its folder: an absolute path or a URL
  std::uint64_t bytes = 0;
  int ranks = 0;
  int writer = 0;
  Metrics metrics;  // the job's own, then the evaluators' scores in log order
  std::int64_t published_unix_ms = 0;
  bool best = false;
  std::string passed_over;  // why a resume went back past it; empty for a normal checkpoint
};

struct TensorInfo {
  std::string name;
  DType dtype = DType::kF32;
  Shape shape;
  Section section = Section::kModel;
  std::vector<std::string> aliases;
  std::optional<int> rank;  // whose it is, for a per-rank value
};

struct TensorTarget {
  std::string name;  // or an alias
  TensorView into;
  Shape start{};  // where `into` lies in the stored tensor; empty if it is the whole
  std::optional<int> rank{};
};

// A published checkpoint, pinned while this object lives if the run can be written to. Every read
// gives verified bytes or throws: kDamaged, kRetired if it had no pin, or the storage's failure.
class Checkpoint {
 public:
  class Impl;
  explicit Checkpoint(std::unique_ptr<Impl> impl);
  ~Checkpoint();
  Checkpoint(Checkpoint&&) noexcept;
  Checkpoint& operator=(Checkpoint&&) noexcept;

  [[nodiscard]] const CheckpointInfo& info() const;
  [[nodiscard]] std::vector<TensorInfo> tensors() const;
  [[nodiscard]] Settings metadata() const;

  // Targets on a GPU are written after the work already on `stream`, and are complete on return.
  void read(const std::vector<TensorTarget>& targets, GpuStream stream = nullptr) const;

  // A local folder with the verified model and side files, and with `state` the rest too, which
  // Hugging Face's from_pretrained loads. From object storage, or if the model was saved in pieces
  // and has to be joined, it is made in TMPDIR and goes with this object.
  [[nodiscard]] std::filesystem::path local_folder(bool state = false);

  // Writes one model.safetensors and the side files into `folder`. A model of more than
  // `max_shard_size` bytes becomes several files and their model.safetensors.index.json.
  void export_to(const std::filesystem::path& folder, bool overwrite = false,
                 std::optional<std::uint64_t> max_shard_size = {}) const;

  // Records a score in the run under the reader's name; a nameless reader records nothing.
  void report(const Metrics& score);

 private:
  std::unique_ptr<Impl> impl_;
};

struct ReaderOptions {
  std::string name{};                               // under which scores are recorded
  Duration pin_timeout = std::chrono::seconds(30);  // how long a pin outlives a dead reader
  std::function<bool()> interrupted{};              // polled in waits; true throws kInterrupted
  LogSink log{};
};

struct RunStatus {
  enum class State {
    kAbsent,
    kStarting,
    kTraining,
    kSaveWaiting,
    kSavesFailing,
    kOwnerSilent,
    kCompleted,
    kStopped,
    kFailed,
    kDamaged,
    kStalled,
  };
  struct Evaluator {
    std::string name;
    std::int64_t unscored = 0;
    std::optional<std::int64_t> scored_step{};  // the newest that it has scored, of those kept
    Duration lag{0};                            // how long the oldest unscored one has waited
  };
  struct Rank {
    int rank = 0;
    std::string host;
    std::int64_t step = 0;
    std::optional<Duration> step_time;  // lately
    std::optional<Duration> work_time;  // the part of that spent on its own lanes
    std::string activity;               // its declared work or what it waits in, if anything
    std::optional<double> waiting{};    // the share of its time spent waiting for other ranks
  };
  struct Save {
    std::int64_t step = 0;
    Duration age{0};
    std::string waiting_for;
  };
  // Over all of the run's jobs.
  struct Time {
    Duration total{0};
    Duration lost_to_saves{0};
    Duration lost_to_restarts{0};
    std::int64_t restarts = 0;
  };
  // All the time from the run's first claim to its last job's end, by cause.
  struct Costs {
    struct Cause {
      std::string name;
      Duration time{0};
      double rank_hours = 0;
    };
    struct Host {
      std::string name;
      Duration time{0};
      double rank_hours = 0;
      std::int64_t failures = 0;
      std::int64_t stalls = 0;
      Duration slow{0};  // the part of `time` that others waited for it
    };

    Duration total{0};
    std::vector<Cause> causes{};  // they add up to `total`; the first is "training"
    double useful_share = 0;
    double rank_hours_lost = 0;
    std::int64_t failures = 0;
    std::vector<Host> hosts{};                // the costliest first
    std::optional<Duration> save_interval{};  // the one that would lose least
    std::string save_advice{};                // what that rests on, or why there is none
  };
  // A host's ranks that are steadily slower than the rest.
  struct Slow {
    std::string host;
    std::vector<int> ranks;
    bool whole_host = false;
    double factor = 0;  // their time for a step's work, over the typical rank's
  };
  struct Stack {
    int count = 0;                   // of the ranks that are here
    std::vector<int> ranks;          // the first 1,024 of them
    std::vector<std::string> lines;  // innermost first
  };
  // Where a job's ranks are, and who holds them up.
  struct Inspection {
    std::string diagnosis;
    std::vector<int> culprits{};
    std::vector<std::string> hosts{};  // the culprits'
    std::vector<Stack> stacks{};
  };
  struct Stall {
    std::int64_t since_unix_ms = 0;
    Duration length{0};
    std::int64_t step = 0;
    Inspection found{};
  };
  // An elastic job went on with other ranks.
  struct Regroup {
    std::int64_t unix_ms = 0;
    std::int64_t step = 0;
    int ranks = 0;
    std::string change;
  };

  State state = State::kAbsent;
  std::string explanation;  // what is going on and what to do, in a sentence or two
  std::string owner;        // "process 4711 on node07, Slurm job 1234"; empty if none
  std::optional<std::int64_t> step;
  std::optional<std::int64_t> next_save_step;
  std::int64_t checkpoints = 0;
  std::optional<CheckpointInfo> latest;
  std::optional<CheckpointInfo> best;
  std::vector<Evaluator> evaluators;
  std::vector<std::string> nearby_runs;  // when there is no run here

  std::optional<std::int64_t> steps;  // at which training is complete
  Metrics metrics;                    // the newest value of each of the job's curves
  std::optional<Time> time;
  std::string last_error;  // of this job or an earlier one

  // Only while a job trains.
  std::optional<double> steps_per_second;
  std::optional<Duration> time_left;
  std::optional<Save> saving;
  std::vector<Rank> ranks;  // of more than 1,024, the slowest

  std::optional<Costs> costs;
  std::vector<Slow> slow;          // as the newest job last saw them; the slowest first
  std::optional<Stall> stall;      // while the state is kStalled
  std::vector<Stall> past_stalls;  // the last few, oldest first

  std::int64_t regroup_count = 0;
  std::vector<Regroup> regroups;  // the last few, oldest first
};

struct Verification {
  struct Problem {
    std::string checkpoint;  // its id; empty for the log
    std::string message;     // names the file
  };

  std::int64_t checkpoints = 0;
  std::uint64_t bytes = 0;
  std::vector<Problem> problems;
};

struct CollectOptions {
  bool dry_run = false;
  bool passed_over = false;                      // also drop what was kept as evidence
  std::vector<std::string> forget_evaluators{};  // stop keeping checkpoints for these
};

struct Collection {
  std::vector<std::string> retired;  // ids
  std::vector<std::string> deleted;  // ids, of retired checkpoints and of failed attempts
  std::uint64_t bytes_freed = 0;
};

// Looks at a run without owning it; needs no MPI. Each call sees the run as it is then. All but
// `status` throw kNotFound, with the status's explanation, when there is no run.
class RunReader {
 public:
  explicit RunReader(const std::string& location, ReaderOptions options = {});
  ~RunReader();
  RunReader(RunReader&&) noexcept;
  RunReader& operator=(RunReader&&) noexcept;

  // Oldest first.
  [[nodiscard]] std::vector<CheckpointInfo> list(bool with_passed_over = false);

  // `which` is "latest", "best", a step or an id.
  [[nodiscard]] Checkpoint open(const std::string& which = "latest");

  [[nodiscard]] RunStatus status();

  // Checks every byte of the log and of all checkpoints, or of the one that `which` names.
  [[nodiscard]] Verification verify(const std::string& which = "");

  // Applies the run's retention rule now, and removes what failed saves left.
  Collection collect(const CollectOptions& options = {});

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

struct FollowOptions {
  ReaderOptions reader{};  // with a name, retention waits for this evaluator's scores
  bool latest_only = false;
  bool forever = false;  // go on after the run is complete

  // How long to wait while no live job owns the run, unless set; if set, for any new checkpoint.
  std::optional<Duration> timeout{};
};

// Hands out a run's checkpoints in log order. While there is none, it logs why.
class Follower {
 public:
  explicit Follower(const std::string& location, FollowOptions options = {});
  ~Follower();
  Follower(Follower&&) noexcept;
  Follower& operator=(Follower&&) noexcept;

  // Nothing once the run is complete. At the timeout it throws kNotFound with the reason. After
  // kDamaged, the next call goes on with the following checkpoint; a damaged log has none.
  [[nodiscard]] std::optional<Checkpoint> next();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace stepwell
