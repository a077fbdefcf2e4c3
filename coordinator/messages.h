#pragma once

#include <stepwell/error.h>
#include <stepwell/text.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/checkpoint_id.h"

// What ranks and their master tell each other.
namespace stepwell {

// Raise it with any change to this file.
inline constexpr int kProtocolVersion = 2;

struct Problem {
  ErrorCode code = ErrorCode::kFailed;
  std::string message;
  std::vector<int> culprits{};
};

// Where a rank's training thread is.
struct Progress {
  enum class Activity {
    kWorking,
    kDeclared,  // in long work with a limit of its own
    kMeeting,   // in a collective or a round, which ends once all ranks are in it
    kWaiting,   // for a save or a decision, which have their own deadlines
  };

  enum class Loop {
    kInside,
    kLeft,      // and it may go back in
    kFinished,  // for good
  };

  std::uint64_t changes = 0;   // moves whenever the thread calls in
  std::uint64_t meetings = 0;  // collectives, rounds and saves begun: equal on ranks in step
  std::int64_t step = 0;
  Activity activity = Activity::kWorking;
  std::string what;
  Duration limit{0};
  Loop loop = Loop::kInside;
};

// Running totals.
struct Pace {
  std::int64_t steps = 0;
  std::int64_t lanes = 0;
  Duration lane_time{0};
  Duration sum_time{0};
  Duration recent_step{0};   // not a total
  Duration waited{0};        // in the program's own collectives, by sampling
  Duration watched{0};       // the time in which that could be told
  std::int64_t batches = 0;  // calls of Run::end_batch
  Duration recent_batch{0};  // not a total
};

namespace to_master {

struct Beat {
  Progress progress;
  Pace pace;
};

// A rank's part in a round: rank 0 gets all parts, and everyone gets its answer.
struct RoundPart {
  std::string payload;
};

struct SaveBegun {
  std::int64_t number = 0;  // a job's saves count from 1
  CheckpointId id;
};

struct ShardsWritten {
  std::int64_t number = 0;
  std::string report;
  // One digest for each group of ranks with which it holds something in common. Group 0 is all.
  std::map<int, std::uint64_t> replica_digests;
  std::optional<Problem> problem;
  bool fatal = false;  // saving again cannot help
};

// What a rank's digest for one group stands for.
struct ReplicaHashes {
  std::int64_t number = 0;
  std::vector<std::string> names;
  std::vector<std::uint64_t> hashes;
};

struct PublishResult {
  std::int64_t number = 0;
  int writer = 0;
  std::uint64_t bytes = 0;
  std::optional<Problem> problem;
};

// The rank will not go past `step` until it has the decision. Nothing if it has left its loop.
struct Promise {
  std::optional<std::int64_t> step;
};

struct StopRequest {
  std::string reason;
};

struct Failure {
  Problem problem;
};

// Where a rank's training thread is, as seen from another thread.
struct Inspection {
  // One of the program's own process groups.
  struct Counter {
    std::string group;
    std::int64_t begun = 0;               // collectives
    Duration timeout{0};                  // at which the framework gives one up
    std::optional<std::int64_t> pending;  // the number of the oldest unfinished one,
    std::string operation;                // what it is,
    Duration age{0};                      // and how long ago it began
  };

  std::int64_t number = 0;
  std::string waits_in{};  // empty unless it is seen to wait for other ranks
  std::vector<Counter> counters{};
  std::string place{};  // the stack in a phrase
  std::string stack{};  // a frame a line, innermost first
  std::string other_threads{};
};

}  // namespace to_master

using ReplicaHashesByGroup = std::map<int, to_master::ReplicaHashes>;

namespace to_rank {

struct Pulse {};

// Ranks on other hosts: one that has lost the master tries them, to tell who is cut off.
struct Witnesses {
  struct Witness {
    std::string host;
    std::string address;
    int port = 0;
  };
  std::vector<Witness> witnesses;
};

struct RoundAnswer {
  std::string payload;
};

struct Elected {
  std::int64_t number = 0;
  CheckpointId id;
  std::vector<std::string> reports;
};

// Digests differ, and the master wants to name the tensors.
struct ReplicaQuestion {
  std::int64_t number = 0;
  int group = 0;
};

struct SaveVerdict {
  std::int64_t number = 0;
  int next_writer = 0;
  std::optional<Problem> problem;
};

struct Proposal {};

// What all ranks do on reaching `step`. It may be nothing.
struct Decision {
  std::int64_t step = 0;
  bool stop = false;
  std::optional<std::int64_t> save_number;  // skipped if another save has taken that number
  std::vector<int> split;                   // empty for no change
};

// Sent as soon as the job fails, so that no rank blames the master for going away.
struct Failing {
  Problem problem;
};

// The run's log is in order, and ranks may leave.
struct End {};

struct Inspect {
  std::int64_t number = 0;
  bool stacks = false;
};

}  // namespace to_rank

using ToMaster = std::variant<to_master::Beat, to_master::RoundPart, to_master::SaveBegun,
                              to_master::ShardsWritten, to_master::PublishResult,
                              to_master::Promise, to_master::StopRequest, to_master::Failure,
                              to_master::ReplicaHashes, to_master::Inspection>;
using ToRank =
    std::variant<to_rank::Pulse, to_rank::Witnesses, to_rank::RoundAnswer, to_rank::Elected,
                 to_rank::SaveVerdict, to_rank::Proposal, to_rank::Decision, to_rank::Failing,
                 to_rank::End, to_rank::ReplicaQuestion, to_rank::Inspect>;

[[nodiscard]] std::string encode(const ToMaster& message);
[[nodiscard]] std::string encode(const ToRank& message);

// Nothing for a frame that is not a message.
[[nodiscard]] std::optional<ToMaster> decode_to_master(std::string_view frame);
[[nodiscard]] std::optional<ToRank> decode_to_rank(std::string_view frame);

}  // namespace stepwell
