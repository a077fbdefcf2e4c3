#pragma once

#include <stepwell/reader.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "storage/run/log/run_log.h"

namespace stepwell {

// Deletes the files of checkpoints that the log shows to be dead.
class Sweeper {
 public:
  // Asked before anything is deleted, and told whether it may once have been published. It may
  // refresh the log.
  using MayDelete = std::function<bool(bool sealed)>;

  Sweeper(std::shared_ptr<Store> store, Env env);

  // Lists the run, then reads the log, and notes the dead folders. Unless `dry_run`, it clears
  // live/ of what dead owners and pins left, and the first time the run of temporary files.
  void scan(RunLog& log, bool dry_run);

  // Notes one folder that is known to be dead.
  void add(const CheckpointId& id);

  // Deletes what is due and adds it to `done`. Returns how long the rest has left of its grace.
  std::optional<Duration> sweep(const RunState& state, const MayDelete& may_delete, bool dry_run,
                                Collection& done);

 private:
  struct Folder {
    CheckpointId id;
    std::optional<Instant> due;
  };

  // False if the folder must wait for its grace to end.
  bool clear(Folder& folder, const RunState& state, const MayDelete& may_delete, bool dry_run,
             Collection& done);

  std::shared_ptr<Store> store_;
  Env env_;
  bool removed_temporaries_ = false;
  std::map<std::string, Folder> dead_;  // by id

  // Folders that stay because of users' files or shared ones, and how many were shared then.
  std::map<std::string, std::int64_t> cleared_;
};

}  // namespace stepwell
