#pragma once

#include <stepwell/run.h>

#include "worker/control/mailbox.h"
#include "worker/launcher.h"

namespace stepwell {

// What a rank's control plane keeps from one generation to the next.
struct RankContext {
  explicit RankContext(RunOptions run_options)
      : options(std::move(run_options)),
        signals(all_stop_signals(options)),
        mailbox(options.interrupted) {}

  // Whether the job goes on from this, with the ranks that are left.
  [[nodiscard]] bool regroups_after(ErrorCode code) const {
    return options.elastic && code == ErrorCode::kRankFailed;
  }

  const RunOptions options;
  const StopSignals signals;
  Mailbox mailbox;
  Instant job_began = std::chrono::steady_clock::now();

  // These two are for an elastic job. The second says why `launch` has given up the generation, if
  // it has, and is called from any thread.
  std::atomic<bool> stop_asked = false;
  std::function<std::optional<Problem>()> abandoned;
};

}  // namespace stepwell
