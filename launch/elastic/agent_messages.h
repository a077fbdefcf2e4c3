#pragma once

#include "coordinator/regroup_messages.h"

// Between `launch` and its agent on a host. An agent greets as a member does, with its own number
// negated.
namespace stepwell::launch {

// How often each tells the other that it is there.
inline constexpr Duration kAgentPulse = std::chrono::milliseconds(100);

namespace to_agent {

struct Pulse {
  Duration patience{0};  // with a `launch` that cannot be reached
};
STEPWELL_WIRE_FIELDS(Pulse, it.patience)

struct Start {
  std::int64_t member = 0;
  std::vector<std::string> command{};
  std::map<std::string, std::string> variables{};
  int local_rank = 0;
  // mpirun gets a TMPDIR of its own. A member that would inherit it gets `launch`'s instead.
  std::string launchers_tmpdir{};
  std::optional<std::string> tmpdir{};
};
STEPWELL_WIRE_FIELDS(Start, it.member, it.command, it.variables, it.local_rank, it.launchers_tmpdir,
                     it.tmpdir)

struct Signal {
  std::int64_t member = 0;
  int number = 0;
};
STEPWELL_WIRE_FIELDS(Signal, it.member, it.number)

}  // namespace to_agent

namespace from_agent {

struct Pulse {};
STEPWELL_WIRE_FIELDS(Pulse)

// What a member has printed for `launch`.
struct Event {
  std::int64_t member = 0;
  std::string json{};
};
STEPWELL_WIRE_FIELDS(Event, it.member, it.json)

// It comes after the member's last event.
struct Exited {
  std::int64_t member = 0;
  int status = 0;
};
STEPWELL_WIRE_FIELDS(Exited, it.member, it.status)

// The agent got TERM, so its host is about to go.
struct Notice {};
STEPWELL_WIRE_FIELDS(Notice)

}  // namespace from_agent

using ToAgent = std::variant<to_agent::Pulse, to_agent::Start, to_agent::Signal>;
using FromAgent =
    std::variant<from_agent::Pulse, from_agent::Event, from_agent::Exited, from_agent::Notice>;

}  // namespace stepwell::launch
