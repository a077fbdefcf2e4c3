#pragma once

#include <memory>

#include "coordinator/commit.h"

namespace stepwell {

struct SaveStatus {
  std::optional<Duration> next_in;  // of a save by time, or a retry
  std::optional<std::int64_t> saving_step;
  std::string waiting_for;
  Duration age{0};
  int failures = 0;
  std::string error;
};

// A job's saves, one commit at a time: their verdicts, and when the clock calls for another.
class Saves {
 public:
  struct Setup {
    CheckpointOptions options;
    Timeouts timeouts;
    Election election;
  };

  // `members` and `out` must outlive this object.
  Saves(Setup setup, const Membership& members, Actions& out, Instant now);
  Saves(const Saves&) = delete;
  Saves& operator=(const Saves&) = delete;

  void receive(int rank, const to_master::SaveBegun& message, Instant now);
  void receive(int rank, to_master::ShardsWritten message, Instant now);
  void receive(int rank, const to_master::ReplicaHashes& message, Instant now);
  void receive(int rank, const to_master::PublishResult& message, Instant now);
  void abandoned(std::int64_t number, std::optional<int> writer, Instant now);
  void tick(Instant now);

  // Whether a save by time, or a retry, should be put to the ranks.
  [[nodiscard]] bool due(Instant now) const;

  // Takes that save, and returns the number it must have.
  [[nodiscard]] std::int64_t schedule();

  [[nodiscard]] bool idle() const { return !commit_; }
  [[nodiscard]] bool has_snapshot_of(int rank) const { return commit_ && commit_->begun_by(rank); }

  [[nodiscard]] Duration longest() const { return longest_; }
  [[nodiscard]] const std::optional<Problem>& fatal() const { return fatal_; }
  [[nodiscard]] SaveStatus status(Instant now) const;

 private:
  [[nodiscard]] bool in_flight(std::int64_t number) const;
  void conclude(Instant now);
  [[nodiscard]] Problem note_failure(const Commit::Result& result, Instant now);
  void log(LogLevel level, std::string text);

  Setup setup_;
  const Membership& members_;
  Actions& out_;
  std::unique_ptr<Commit> commit_;
  std::int64_t last_number_ = 0;
  std::optional<Instant> due_at_;
  Instant next_reminder_;
  Duration longest_{0};
  int failures_ = 0;
  std::string error_;
  std::optional<Problem> fatal_;
};

}  // namespace stepwell
