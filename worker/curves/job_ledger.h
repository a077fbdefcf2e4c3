#pragma once

#include "base/env.h"
#include "storage/run/curves/job_record.h"
#include "worker/curves/slow_ranks.h"

namespace stepwell {

// Puts each moment of one job under its cause, as rank 0 sees it. It owns no thread or clock.
class JobLedger {
 public:
  // What the master knows at one of its ticks.
  struct Tick {
    std::int64_t step = 0;
    bool saving = false;
    std::optional<RunStatus::Stall> stall{};  // its `since_unix_ms` may waver
    std::optional<SlowRanks::Verdict> slowness{};
  };

  // Ticks that lie `rank_timeout` apart mean that this process stood still.
  JobLedger(int ranks, Duration rank_timeout, Instant now);

  void begin_restoring(Instant now);
  void begin_training(std::int64_t step, Instant now);
  void begin_pause(Instant now);
  void end_pause(Instant now, bool for_memory = false);
  void save_begun(std::int64_t step);
  void observe(Tick tick, Instant now);

  // `silence` is the wait for culprits that had stopped answering, if they had.
  void fail(std::vector<std::string> hosts, std::optional<RunStatus::Stall> silence, Instant now);

  [[nodiscard]] const std::optional<RunStatus::Stall>& stall() const { return stall_; }

  // Fills in this job's own ledger, stalls, slow ranks and culprits, as if it were killed now.
  void describe(Instant now, JobRecord& record) const;

 private:
  void advance(Instant now);
  void begin_stall(RunStatus::Stall stall, Instant now);
  void end_stall();
  void count_slowness(SlowRanks::Verdict verdict);

  int ranks_;
  Duration rank_timeout_;
  Ledger ledger_;
  Instant counted_to_;
  Ledger::Cause phase_ = Ledger::Cause::kStartUp;
  std::optional<Instant> paused_at_;
  Duration paused_for_memory_{0};  // says nothing about how often to save
  bool saving_ = false;
  std::int64_t step_ = 0;
  Instant stepped_at_;
  Instant calm_since_;  // no stall that is yet to be noticed reaches back past this
  std::optional<RunStatus::Stall> stall_;
  std::vector<RunStatus::Stall> past_stalls_;
  std::vector<RunStatus::Slow> slow_;
  std::optional<std::vector<std::string>> blamed_;
};

}  // namespace stepwell
