#pragma once

#include <stepwell/error.h>

#include <functional>
#include <memory>

#include "storage/run/log/entry.h"
#include "storage/run/ownership/heartbeat.h"
#include "worker/task_thread.h"

namespace stepwell {

// What the run's owner does in storage besides saving, all in the background: the heartbeat,
// retention, and the log entries that the master asks for. Callbacks come on those threads.
class OwnerDuties {
 public:
  using Replaced = std::function<void(const Error&)>;

  OwnerDuties(std::shared_ptr<Store> store, Env env, const entry::Claim& claim, Replaced replaced);

  void set_status(Heartbeat status);

  // Not before the job has resumed, since it may need an older checkpoint.
  void begin_retention();
  void collect_soon();

  // `done` gets the writer if the attempt was published after all.
  void abandon(entry::Abandon abandon, std::function<void(std::optional<int>)> done);

  // A job that did not fail first collects once more. `done` gets what went wrong, if anything.
  void finish(entry::Finish finish, std::function<void(std::optional<Error>)> done);

 private:
  class Shared;
  std::shared_ptr<Shared> shared_;
  // Two threads, so that a long deletion does not make the owner look dead.
  TaskThread log_thread_;
  TaskThread heartbeat_thread_;
};

}  // namespace stepwell
