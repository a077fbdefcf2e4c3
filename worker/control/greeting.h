#pragma once

#include "base/wire.h"
#include "coordinator/messages.h"

namespace stepwell {

// The first thing on a connection to the master. Its fields never change, so that any two versions
// of stepwell can at least name each other.
struct Greeting {
  int protocol = kProtocolVersion;
  std::string version;
  int rank = 0;
  std::string host;
  int witness_port = 0;
  int reserved = -1;
};
STEPWELL_WIRE_FIELDS(Greeting, it.protocol, it.version, it.rank, it.host, it.witness_port,
                     it.reserved)

}  // namespace stepwell
