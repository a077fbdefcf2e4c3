#pragma once

#include <stepwell/logging.h>

#include "coordinator/diagnosis.h"

// What the master's state machines ask their driver to do, in order.
namespace stepwell {
namespace action {

struct Send {
  int rank = 0;
  ToRank message;
};

struct Broadcast {
  ToRank message;
};

struct Log {
  LogLevel level = LogLevel::kInfo;
  std::string text;
};

// Hand these to rank 0, by rank.
struct RoundComplete {
  std::vector<std::string> payloads;
};

// Append `abandon`, then call Master::abandoned.
struct Abandon {
  std::int64_t number = 0;
  CheckpointId id;
  std::string reason;
};

// An attempt is over, one way or the other, so retention may have work.
struct Settled {
  CheckpointId id;
  bool published = false;
};

// The job has failed. It comes once.
struct Fail {
  Problem problem;
};

// Nothing more is expected of the failed job: log its `finish` and send End.
struct Close {
  Problem problem;
};

// The answer to Master::inspect.
struct Inspected {
  Diagnosis diagnosis;
};

}  // namespace action

using Action =
    std::variant<action::Send, action::Broadcast, action::Log, action::RoundComplete,
                 action::Abandon, action::Settled, action::Fail, action::Close, action::Inspected>;
using Actions = std::vector<Action>;

}  // namespace stepwell
