#pragma once

#include "worker/control/rank_link.h"
#include "worker/memory/inheritance.h"
#include "worker/saving/saver.h"
#include "worker/startup/load_state.h"

namespace stepwell {

struct OpenedRun {
  SaveDestination destination;
  Rank::Start start;
  Settings metadata;
  TrainingSetup setup;  // on rank 0
};

// How a generation of an elastic job follows the ones before it.
struct Succession {
  std::string owner{};
  std::vector<std::string> succeeds{};
  std::optional<std::int64_t> step{};  // if the ranks have the state, and restore nothing
  std::string change{};
  std::vector<std::string> lost_hosts{};
};

// Start-up after the handshake, on every rank: rank 0 claims the run, the others find their way to
// its storage, and all restore the same checkpoint. `roster` is needed on rank 0 only, and
// `inheritance` is null without snapshots in memory.
[[nodiscard]] OpenedRun open_run(RankLink& link, std::shared_ptr<Store> store, const Roster& roster,
                                 const TrackedState& state, bool subsets,
                                 std::vector<std::string> side_files,
                                 const BeforeRestore& before_restore, const Succession& succession,
                                 memory::Inheritance* inheritance);

}  // namespace stepwell
