#pragma once

#include "storage/run/reading/run_view.h"

namespace stepwell {

// Asks the job that owns the run where its ranks are. Throws kNotFound if there is no live job,
// kUnsupported if it takes no such requests, and kTimeout if it does not answer.
[[nodiscard]] RunStatus::Inspection ask_for_stacks(RunView& view);
[[nodiscard]] RunStatus::Inspection ask_for_stacks(const std::string& location);

}  // namespace stepwell
