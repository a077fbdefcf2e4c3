#pragma once

#include <stepwell/reader.h>

#include <cstdint>
#include <string>
#include <vector>

namespace stepwell {

struct Curve {
  struct Point {
    std::int64_t step = 0;
    double value = 0;  // with the precision of a float
  };

  std::string name;
  std::string evaluator;      // empty for the job's own
  std::vector<Point> points;  // by step, without what a resume or a rollback has undone
};

// All that has happened in a run. Times are on the clocks of the hosts that wrote them.
struct RunHistory {
  struct Job {
    enum class End { kRunning, kCompleted, kStopped, kFailed, kVanished, kRegrouped };

    std::string process;  // "process 4711 on node07"
    int ranks = 0;
    std::int64_t began_unix_ms = 0;
    std::int64_t last_seen_unix_ms = 0;
    std::int64_t first_step = 0;
    std::int64_t last_step = 0;
    End end = End::kVanished;  // killed, cut off or replaced, unless it said otherwise
    std::string error;
    bool from_memory = false;  // it went on from a snapshot, and not from a checkpoint
    std::string regroup{};  // if it is a later generation of the job before it: who left and joined
  };
  struct Save {
    enum class Fate { kKept, kRetired, kPassedOver, kFailed };

    std::string id;
    std::int64_t step = 0;
    std::int64_t unix_ms = 0;
    std::uint64_t bytes = 0;
    int writer = 0;
    Fate fate = Fate::kKept;
    std::string reason;  // why it failed or was passed over
  };

  std::string location;  // an absolute path or a URL
  RunStatus status;
  Settings identity;
  std::vector<Job> jobs;                 // oldest first
  std::vector<Save> saves;               // oldest first
  std::vector<RunStatus::Stall> stalls;  // the last few of each job, oldest first
  std::vector<Curve> curves;
};

// Reads the whole log and every curve. Throws kNotFound if there is no run.
[[nodiscard]] RunHistory read_history(const std::string& location);

}  // namespace stepwell
