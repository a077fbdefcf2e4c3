#pragma once

#include <stepwell/reader.h>
#include <stepwell/run_options.h>

#include <deque>

#include "storage/run/log/run_log.h"

namespace stepwell {

// Rank 0's choice of what a job starts from: the newest checkpoint that verifies, or what
// RunOptions::from names.
class StartingPoint {
 public:
  struct Candidate {
    CheckpointId id;
    std::string manifest_hash;
    std::string other_run;  // its location, if the job takes only the weights of another run
  };

  // Checks `from` against `state`, so that a wrong one is refused before the run is claimed. A
  // job that is `restarted` does not repeat the last rollback.
  StartingPoint(const RunOptions& options, std::shared_ptr<Store> store, Env env,
                const RunState& state, bool restarted = false);

  // Once the run is claimed, when nobody else can publish.
  void plan(const RunState& state);

  // After `plan`: whether `from` asks for something else than what the last job went on from.
  [[nodiscard]] bool starts_anew(const RunState& state) const {
    return using_from_ && (!other_store_ || state.last_from != from_ || !restarted_);
  }

  // Null for a new run.
  [[nodiscard]] const Candidate* candidate() const;
  [[nodiscard]] const std::shared_ptr<Store>& other_store() const { return other_store_; }

  // Moves on to the checkpoint before. Throws kDamaged if there is none, and kNotOwner or kRetired
  // if the log shows that the candidate's files were deleted on purpose.
  void reject(RunLog& log, const std::string& owner, const std::string& damage);

  // Logs that the job starts from the candidate.
  void accept(RunLog& log, const std::string& owner);

 private:
  [[nodiscard]] bool from_applies(const RunState& state) const;
  [[nodiscard]] Candidate other_run_candidate();

  std::shared_ptr<Store> store_;
  Env env_;
  bool restarted_;
  std::string from_;  // as the log remembers it; empty for none
  std::string which_;
  std::shared_ptr<Store> other_store_;
  std::optional<Checkpoint> pinned_;
  bool using_from_ = false;
  std::deque<Candidate> candidates_;
  Settings reasons_;
};

}  // namespace stepwell
