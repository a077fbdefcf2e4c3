#pragma once

#include <stepwell/error.h>
#include <stepwell/logging.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "storage/run/salvage/left_out.h"

namespace stepwell {

struct CopyProgress {
  std::int64_t step = 0;  // of the checkpoint in hand
  std::uint64_t total_bytes = 0;
  std::uint64_t written_bytes = 0;
  std::uint64_t checked_bytes = 0;  // read back from the destination
};

struct CopyOptions {
  std::string which{};   // "latest", "best", a step or an id; empty for all
  bool salvage = false;  // go by the manifests and what is left of the log

  // Both may be called from any thread, one call at a time.
  std::function<void(const CopyProgress&)> progress{};
  std::function<bool()> interrupted{};  // true throws kInterrupted

  LogSink log{};
};

struct CopyResult {
  using Left = LeftOut;

  std::string source;  // both as an absolute path or a URL
  std::string destination;
  std::vector<std::string> copied;  // ids, oldest first
  std::int64_t present = 0;         // how many an earlier copy had brought
  std::uint64_t bytes = 0;          // of those copied
  std::vector<Left> left;
};

// Makes `destination` a run with the checkpoints, scores and settings of `source`, or brings an
// earlier copy up to date. Whenever it ends, the destination is a valid run. Throws kInvalid for a
// destination that holds any other run, and kNotFound if there is nothing to copy.
CopyResult copy_run(const std::string& source, const std::string& destination,
                    const CopyOptions& options = {});

}  // namespace stepwell
