#pragma once

#include "coordinator/wire_types.h"

// What ranks, `launch` and keepers tell each other about snapshots in memory. A keeper is a process
// that holds buffers on one host. A session is one generation's use of them, in two slots: one for
// the newest whole snapshot, and one for the next.
namespace stepwell::memory {

inline constexpr std::string_view kRankService = "snapshots";
inline constexpr std::string_view kKeeperService = "keeper";

struct Slot {
  std::int64_t session = 0;  // they count from 1
  int index = 0;

  auto operator<=>(const Slot&) const = default;
};
STEPWELL_WIRE_FIELDS(Slot, it.session, it.index)

struct BufferName {
  Slot slot;
  int rank = 0;

  auto operator<=>(const BufferName&) const = default;
};
STEPWELL_WIRE_FIELDS(BufferName, it.slot, it.rank)

// What a keeper says of itself, in each pulse.
struct KeeperInfo {
  std::int64_t id = 0;  // never that of an earlier keeper
  std::string host;
  std::string invitation;  // a secret
  std::uint64_t bytes_held = 0;
  std::uint64_t bytes_available = 0;
};
STEPWELL_WIRE_FIELDS(KeeperInfo, it.id, it.host, it.invitation, it.bytes_held, it.bytes_available)

// The pulse of `launch`. Keepers free the other slots of the sessions up to `newest_session`.
struct Wanted {
  std::int64_t newest_session = 0;
  std::vector<Slot> slots;
};
STEPWELL_WIRE_FIELDS(Wanted, it.newest_session, it.slots)

struct Extent {
  int rank = 0;  // in whose buffer
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};
STEPWELL_WIRE_FIELDS(Extent, it.rank, it.offset, it.size)
using Extents = std::map<std::string, Extent>;  // by the file's key

// One rank's share of a snapshot.
struct Part {
  std::string report;
  Extents files;
  std::vector<std::int64_t> keepers;  // each has all of it
};
STEPWELL_WIRE_FIELDS(Part, it.report, it.files, it.keepers)

// A snapshot that was whole everywhere. `lineage` and `note` are rank 0's own.
struct Kept {
  Slot slot;
  CheckpointId id;
  std::vector<Part> parts;  // by rank
  std::string lineage;
  std::string note;
};
STEPWELL_WIRE_FIELDS(Kept, it.slot, it.id, it.parts, it.lineage, it.note)

struct Begun {
  std::int64_t session = 0;
  std::optional<Kept> kept;
  std::vector<KeeperInfo> keepers;  // those that answer
};
STEPWELL_WIRE_FIELDS(Begun, it.session, it.kept, it.keepers)

namespace to_launch {

// The reply is a keeper for each host, and one more on another host if there is only one of them.
struct Place {
  std::vector<std::string> hosts;
  Duration silence{0};  // after which a keeper counts as lost
};
STEPWELL_WIRE_FIELDS(Place, it.hosts, it.silence)

// From the run's new owner. It ends the run's earlier session; the reply is a Begun. The new one
// lasts as long as this connection.
struct Begin {
  std::string url;
  std::string run;  // as LaunchEvents call it
};
STEPWELL_WIRE_FIELDS(Begin, it.url, it.run)

// Gives the session its lineage. The kept snapshot gets it too, or else is dropped.
struct Succeed {
  std::int64_t session = 0;
  std::string lineage;
  bool keep = false;
};
STEPWELL_WIRE_FIELDS(Succeed, it.session, it.lineage, it.keep)

// The reply comes once all ranks have sent theirs: why the snapshot is not whole, or nothing.
struct Written {
  BufferName buffer;
  int ranks = 0;
  CheckpointId id;
  std::optional<Part> part;  // nothing after a failure
  std::map<int, std::uint64_t> replica_digests;
  std::string note;
};
STEPWELL_WIRE_FIELDS(Written, it.buffer, it.ranks, it.id, it.part, it.replica_digests, it.note)

}  // namespace to_launch

namespace to_keeper {

// Makes the buffer anew if there is a size. The reply is a ticket for `open_buffer`.
struct Open {
  BufferName buffer;
  std::optional<std::uint64_t> size;
};
STEPWELL_WIRE_FIELDS(Open, it.buffer, it.size)

struct Write {
  BufferName buffer;
  std::uint64_t offset = 0;
  std::string bytes;
};
STEPWELL_WIRE_FIELDS(Write, it.buffer, it.offset, it.bytes)

struct Read {
  BufferName buffer;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};
STEPWELL_WIRE_FIELDS(Read, it.buffer, it.offset, it.size)

}  // namespace to_keeper

using ToLaunch =
    std::variant<to_launch::Place, to_launch::Begin, to_launch::Succeed, to_launch::Written>;
using ToKeeper = std::variant<to_keeper::Open, to_keeper::Write, to_keeper::Read>;

}  // namespace stepwell::memory
