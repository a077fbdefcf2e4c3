#pragma once

#include <stepwell/trials.h>

namespace stepwell {

// Checks every byte of a run's checkpoint and, if retention may yet take it, leaves a pin that
// lapses after `options.hold`. Throws kRetired or kDamaged.
void assure_checkpoint(const std::string& run, const std::string& id, const RankOptions& options);

}  // namespace stepwell
