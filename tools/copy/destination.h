#pragma once

#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "storage/run/log/run_log.h"

namespace stepwell {

// The log of a copy. Checkpoints keep their ids, so it claims the run under each one's own token.
// It appends only what the log lacks: a copy that is up to date does not change.
class Destination {
 public:
  // `origin` is where `source` lies. Throws kInvalid unless the store holds no run, or a copy from
  // there that nobody has trained in, and kNotOwner if another copy is writing to it.
  Destination(std::shared_ptr<Store> store, Env env, std::string origin, const RunState& source);

  [[nodiscard]] const RunState& state() const { return log_.state(); }

  // Whether the run's order still has a place for `id`.
  [[nodiscard]] bool can_take(const CheckpointId& id, const RunState& source) const;

  // To be called before a checkpoint's files are written or removed. Throws kNotOwner once a job or
  // another copy has taken over.
  void claim(const std::string& owner, const RunState& source);

  // With its scores and its passed-over mark.
  void publish(const CheckpointRecord& checkpoint, const RunState& source);

  // Brings over what has changed about checkpoints that are here already, and gives up the run.
  void finish(const RunState& source);

  // Gives up the run after a failure, if this object has claimed it.
  void stop_early();

 private:
  class DatedClock;

  void require_own_copy(const RunState& source);
  void require_hold(const RunState& run) const;
  void append(const entry::Change& change);
  void copy_scores(const CheckpointRecord& checkpoint);
  void copy_marks(const RunState& source);
  void copy_evaluators(const RunState& source);

  std::shared_ptr<Store> store_;
  Env env_;
  std::string origin_;
  std::shared_ptr<DatedClock> clock_;
  RunLog log_;
  std::optional<entry::Claim> last_claim_;  // the newest that this object has seen or made
  bool claimed_ = false;
  std::jthread heartbeat_;
};

}  // namespace stepwell
