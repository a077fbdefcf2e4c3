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
  // entry that no summary covers (see `damage`). Throws kUnsupported for a log that needs a newer
  // stepwell, and kNotFound on noticing that the run was deleted or replaced.
  const RunState& refresh();

  // As of the last `refresh` or `append`.
  [[nodiscard]] const RunState& state() const;

  // Reads to the end, decides and creates the next entry; on losing that number, reads on and
  // decides again. False if `decide` returned nothing. Throws what RunState::forbids says, kDamaged
  // for a broken log, or the store's failure, after which the entry may still land.
  // A job's entries keep what the log needs as young as themselves.
  bool append(const Decide& decide);
  void append(const entry::Change& change);

  // What is known to be wrong with the log, as kDamaged.
  [[nodiscard]] std::optional<Error> damage() const;

  // Throws `damage`, or kUnsupported if the log holds a kind of entry that this version lacks.
  void require_writable() const;

  // Throws kNotFound if the last entry read is gone or is another now, unless a purge took it and
  // the run has gone on. One request.
  void confirm_head();

  // Like `refresh`, but lists what lies past the apparent end, to notice a gap there.
  const RunState& look_past_end();

  // Only that listing: one request if the last `refresh` reached the end.
  void look_for_gap();

  // The entries that a newcomer reads to get the state, oldest first. The rest may be purged.
  [[nodiscard]] const std::vector<std::int64_t>& needed_entries() const;

  // If the log's oldest entries are lost and no summary covers them, the state is rebuilt from what
  // is left, and counts as damage. This lets the next entry, a claim, make it the run's own.
  // Returns whether it is such a state.
  bool accept_rebuilt_state();

  [[nodiscard]] Store& store() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace stepwell
