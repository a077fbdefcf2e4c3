#pragma once

#include <stepwell/reader.h>

#include <functional>
#include <memory>
#include <string>

#include "storage/run/log/run_log.h"

namespace stepwell {

// Applies the retention rule of the run's newest claim. It remembers since when it has seen pins
// stand still and folders lie retired, so keep one for the life of a job.
class Collector {
 public:
  struct Round {
    Collection done;
    bool pending = false;     // a pin, an evaluator or the grace time holds something back
    std::string waiting_for;  // those of them that time alone may settle, in words
  };

  // Throws kDamaged unless the checkpoint is whole.
  using CheckWhole = std::function<void(const entry::Publish&)>;

  // `owner` is the job's token, or empty for `gc`. `log` must outlive this object.
  Collector(std::shared_ptr<Store> store, RunLog& log, Env env, std::string owner);

  // With another test than the usual one: sizes for an owner, every byte for `gc`.
  Collector(std::shared_ptr<Store> store, RunLog& log, Env env, std::string owner,
            CheckWhole check_whole);
  ~Collector();

  // Does what can be done now, without sleeping. Throws kNotOwner if `owner` has been replaced.
  Round collect(const CollectOptions& options = {});

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace stepwell
