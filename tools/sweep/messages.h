#pragma once

#include <stepwell/keep.h>

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/wire.h"

// What a sweep's master and its free slots tell each other.
namespace stepwell::sweep {

// Look at this trial, and run it if it is nobody's and not finished.
struct TrialOrder {
  int index = 0;
  std::string root;
  std::string name;
  Settings params;
  Settings recipe;
  bool built_in = false;  // if so, `words` are arguments of this program
  std::vector<std::string> words;
  std::string refusal;  // why the trial cannot run, if it cannot
  std::string sweep;
  Duration timeout{0};

  bool was_held = false;       // this sweep has seen another at work on it
  std::int64_t displaces = 0;  // the number of a record whose holder counts as dead
};
STEPWELL_WIRE_FIELDS(TrialOrder, it.index, it.root, it.name, it.params, it.recipe, it.built_in,
                     it.words, it.refusal, it.sweep, it.timeout, it.was_held, it.displaces)

// The sweep that is running a trial, as far as one look can tell.
struct TrialHolder {
  std::int64_t record = 0;
  std::optional<std::uint64_t> counter;
  bool dead = false;
  Duration timeout{0};
  Duration absence_lag{0};
  Duration look_again{0};
};
STEPWELL_WIRE_FIELDS(TrialHolder, it.record, it.counter, it.dead, it.timeout, it.absence_lag,
                     it.look_again)

struct TrialReport {
  enum class Kind {
    kCompleted,
    kSkipped,  // it was complete already
    kFailed,
    kUnrecorded,  // failed, because its folder cannot be read or written
    kStopped,
    kHeld,
  };

  int index = 0;
  Kind kind = Kind::kFailed;
  std::string message{};
  TrialHolder holder{};
};
constexpr TrialReport::Kind wire_last(TrialReport::Kind /*any*/) {
  return TrialReport::Kind::kHeld;
}
STEPWELL_WIRE_FIELDS(TrialReport, it.index, it.kind, it.message, it.holder)

// In either direction.
struct SweepStop {
  bool kill = false;
};
STEPWELL_WIRE_FIELDS(SweepStop, it.kill)

struct SweepEnd {
  int status = 0;
  bool rank_lost = false;
};
STEPWELL_WIRE_FIELDS(SweepEnd, it.status, it.rank_lost)

// Never sent: it stands for a connection that has broken or fallen silent.
struct PeerLost {
  std::string reason;
};
STEPWELL_WIRE_FIELDS(PeerLost, it.reason)

using SweepMessage = std::variant<TrialOrder, TrialReport, SweepStop, SweepEnd, PeerLost>;

}  // namespace stepwell::sweep
