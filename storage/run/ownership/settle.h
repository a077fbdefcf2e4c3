#pragma once

#include "storage/run/log/run_log.h"

// The two ends of an attempt to save. The log admits only the first.
namespace stepwell {

// Returns the rank whose `publish` the log holds: another one's, if that was quicker. Throws
// kNotOwner for a fenced job and kFailed for an abandoned attempt.
int publish_checkpoint(RunLog& log, const entry::Publish& publish);

// Returns nothing once the attempt is abandoned, or its writer if it was published after all.
[[nodiscard]] std::optional<int> abandon_checkpoint(RunLog& log, const entry::Abandon& abandon);

}  // namespace stepwell
