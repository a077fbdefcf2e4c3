#pragma once

#include <stepwell/reader.h>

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
    case State::kStalled:
      return "stalled";
  }
  return "unknown";
}

// From 0 to 1.
[[nodiscard]] double share_of(Duration part, Duration whole);

// "12.5%".
[[nodiscard]] std::string format_share(double share);
[[nodiscard]] std::string format_rank_hours(double rank_hours);

// "steps done again" for "steps_redone".
[[nodiscard]] std::string_view label_of(const RunStatus::Costs::Cause& cause);

// "2 failures, 1 stall, 40 s of slowness".
[[nodiscard]] std::string faults_of(const RunStatus::Costs::Host& host);

// "rank 3 (node07) takes 2.1 times as long as the others".
[[nodiscard]] std::string describe(const RunStatus::Slow& slow);

// "12 s at step 25, from 2026-03-01 14:05:09 UTC".
[[nodiscard]] std::string describe(const RunStatus::Stall& stall);

// "ranks 0-2, 4".
[[nodiscard]] std::string ranks_of(const RunStatus::Stack& stack);

}  // namespace stepwell::report
