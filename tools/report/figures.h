#pragma once

#include <stepwell/reader.h>

#include <algorithm>

#include "base/env.h"

// What the report and `status` both show.
namespace stepwell::report {

[[nodiscard]] inline std::string_view name_of(RunStatus::State state) {
  using State = RunStatus::State;
  switch (state) {
    case State::kAbsent:
      return "absent";
    case State::kStarting:
      return "starting";
    case State::kTraining:
      return "training";
    case State::kSaveWaiting:
      return "save_waiting";
    case State::kSavesFailing:
      return "saves_failing";
    case State::kOwnerSilent:
      return "owner_silent";
    case State::kCompleted:
      return "completed";
    case State::kStopped:
      return "stopped";
    case State::kFailed:
      return "failed";
    case State::kDamaged:
      return "damaged";
  }
  return "unknown";
}

// From 0 to 1.
[[nodiscard]] inline double share_of(Duration part, const RunStatus::Time& time) {
  return time.total > Duration::zero() ? std::min(to_seconds(part) / to_seconds(time.total), 1.0)
                                       : 0;
}

}  // namespace stepwell::report
