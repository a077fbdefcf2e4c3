#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "base/env.h"
#include "storage/run/log/run_state.h"
#include "storage/stores/store.h"

namespace stepwell {

// One thread's view of a run's log. It starts no thread and holds no lock.
class RunLog {
 public:
  // Looks at the newest state and returns the change to append, or nothing. It may throw.
  using Decide = std::function<std::optional<entry::Change>(const RunState&)>;

  // A run that this log begins gets `new_run_id`, or else a random one.
  RunLog(std::shared_ptr<Store> store, Env env, std::string new_run_id = {});
  ~RunLog();

  // Reads to the end. When nothing is new, that is one request. It stops short of a gap or a bad
  // entry (see `damage`). Throws kUnsupported for a log that needs a newer stepwell, and kNotFound
  // on noticing that the run was deleted or replaced.
  const RunState& refresh();

  // As of the last `refresh` or `append`.
  [[nodiscard]] const RunState& state() const;

  // Reads to the end, decides and creates the next entry; on losing that number, reads on and
  // decides again. False if `decide` returned nothing. Throws what RunState::forbids says, kDamaged
  // for a broken log, or the store's failure, after which the entry may still land.
  bool append(const Decide& decide);
  void append(const entry::Change& change);

  // What is known to be wrong with the log, as kDamaged.
  [[nodiscard]] std::optional<Error> damage() const;

  // Throws `damage`, or kUnsupported if the log holds a kind of entry that this version lacks.
  void require_writable() const;

  // Throws kNotFound if the last entry read is gone or is another now. One request.
  void confirm_head();

  // Like `refresh`, but lists what lies past the apparent end, to notice a gap there.
  const RunState& look_past_end();

  // Only that listing: one request if the last `refresh` reached the end.
  void look_for_gap();

  // Also notices a gap before the end: anywhere in a local log, in the tail of a remote one.
  const RunState& check_listing();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace stepwell
