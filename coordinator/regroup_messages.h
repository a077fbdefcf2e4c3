#pragma once

#include <fmt/core.h>

#include "coordinator/wire_types.h"

// Between `stepwell launch` and the members of an elastic job. A member is a process; it has
// another rank in each generation that it is part of.
namespace stepwell {

inline constexpr int kRegroupVersion = 1;
inline constexpr int kMaxElasticRanks = 1024;

// What `launch` gives each member that it starts.
inline constexpr const char* kRendezvousVariable = "STEPWELL_RENDEZVOUS";  // Invitation, in hex
inline constexpr const char* kMemberVariable = "STEPWELL_MEMBER";          // MemberStart::encode

// The rank and size stand in until the member is in a generation. Only the first member has rank 0.
struct MemberStart {
  std::int64_t member = 0;  // never used again for another process
  int rank = 0;
  int size = 1;
  int local_rank = 0;  // its slot on its host, which picks its GPU

  [[nodiscard]] std::string encode() const {
    return fmt::format("{},{},{},{}", member, rank, size, local_rank);
  }
};

// The greeting on a member's connection.
struct MemberGreeting {
  int version = kRegroupVersion;
  std::int64_t member = 0;
};
STEPWELL_WIRE_FIELDS(MemberGreeting, it.version, it.member)

// How far a member's state is. A sum counts once it has been returned to the program.
struct Position {
  std::int64_t sums = 0;
  std::int64_t step = 0;

  auto operator<=>(const Position&) const = default;
};
STEPWELL_WIRE_FIELDS(Position, it.sums, it.step)

namespace to_launch {

// Ten times a second, from the member's first `Ready` on.
struct Pulse {
  std::uint64_t changes = 0;  // grows while the training thread gets on
  Duration declared{0};       // the limit of the declared work that it is in, if any
};
STEPWELL_WIRE_FIELDS(Pulse, it.changes, it.declared)

// The member waits for a Plan, a CatchUp or a Dismissal.
struct Ready {
  std::int64_t generation = 0;         // the last that it had a Plan for; 0 if none
  std::optional<Position> position{};  // none if it has no state yet
  bool at_step_end = false;            // its state is as a save would take it, so it can be copied
  bool stopping = false;               // the ranks have agreed to stop at this step
  bool save_owed = false;  // a save was in flight, or fell due, and may not be published
  // Why its generation ended; none if that was planned. The culprits are ranks of that generation.
  std::optional<Problem> problem{};
  bool was_master = false;
  std::string address{};  // for its links; holds a secret
  int lanes = 0;          // no generation has more ranks
  Duration rank_timeout{0};
  Duration start_timeout{0};
};
STEPWELL_WIRE_FIELDS(Ready, it.generation, it.position, it.at_step_end, it.stopping, it.save_owed,
                     it.problem, it.was_master, it.address, it.lanes, it.rank_timeout,
                     it.start_timeout)

// The generation has claimed the run and trains, and this member has the state.
struct Started {
  std::int64_t generation = 0;
  std::int64_t step = 0;
};
STEPWELL_WIRE_FIELDS(Started, it.generation, it.step)

// It got SIGTERM, and should leave at a step's end.
struct Notice {};
STEPWELL_WIRE_FIELDS(Notice)

// The run's end is logged.
struct Finished {
  bool stopped = false;
};
STEPWELL_WIRE_FIELDS(Finished, it.stopped)

// The job has failed in a way that no regroup mends, such as NaN or an exception in the program.
struct Failed {
  Problem problem;
};
STEPWELL_WIRE_FIELDS(Failed, it.problem)

}  // namespace to_launch

namespace to_member {

struct Plan {
  std::int64_t generation = 0;  // from 1
  int rank = 0;
  std::vector<std::string> addresses{};  // by rank
  // Ranks below this have the state, and the rest get it from rank 0. If 0, all start from storage.
  int holders = 0;
  Position position{};
  bool at_step_end = false;  // all holders are
  bool stopping = false;
  bool save_owed = false;
  // The token to claim with, and those of this job's earlier generations that may hold the claim.
  std::string owner{};
  std::vector<std::string> succeeds{};
  std::string change{};                   // for people: "rank 2 (node07) died", "1 rank joined"
  std::vector<std::string> lost_hosts{};  // of the members that were lost since the last generation
};
STEPWELL_WIRE_FIELDS(Plan, it.generation, it.rank, it.addresses, it.holders, it.position,
                     it.at_step_end, it.stopping, it.save_owed, it.owner, it.succeeds, it.change,
                     it.lost_hosts)

// Another member is further. No sum is returned anywhere before every rank has it, so this member
// can go on alone, with the sum that it holds, to its next call. There it is Ready again.
struct CatchUp {};
STEPWELL_WIRE_FIELDS(CatchUp)

// The generation is over, as `launch` knows, even if its master does not or has yet to be made.
struct Abandon {
  std::int64_t generation = 0;
  std::string why;
};
STEPWELL_WIRE_FIELDS(Abandon, it.generation, it.why)

// A member waits to join or to leave. The ranks agree on a step, and are Ready at its end.
struct RegroupWanted {
  std::int64_t generation = 0;
};
STEPWELL_WIRE_FIELDS(RegroupWanted, it.generation)

// Save and stop, as after a stop signal.
struct Stop {};
STEPWELL_WIRE_FIELDS(Stop)

// The member is in no generation from now on.
struct Dismissal {
  enum class Kind {
    kLeft,       // on its own notice; its run ends as a stopped one
    kCompleted,  // the run's end was logged, and this member had not heard
    kStopped,
    kFailed,  // it was given up, or the job falls to the next level
  };
  Kind kind = Kind::kFailed;
  std::string why{};
};
constexpr Dismissal::Kind wire_last(Dismissal::Kind /*any*/) { return Dismissal::Kind::kFailed; }
STEPWELL_WIRE_FIELDS(Dismissal, it.kind, it.why)

}  // namespace to_member

using ToLaunch = std::variant<to_launch::Pulse, to_launch::Ready, to_launch::Started,
                              to_launch::Notice, to_launch::Finished, to_launch::Failed>;
using ToMember = std::variant<to_member::Plan, to_member::CatchUp, to_member::Abandon,
                              to_member::RegroupWanted, to_member::Stop, to_member::Dismissal>;

}  // namespace stepwell
