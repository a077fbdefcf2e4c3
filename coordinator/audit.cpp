#include "coordinator/audit.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"

namespace stepwell {

constexpr std::string_view kEarlierAreSuspect =
    "The step is discarded, but earlier ones are suspect";

bool is_failed_audit(std::string_view message) {
  return message.find(kEarlierAreSuspect) != std::string_view::npos;
}

std::optional<Audit> Audit::plan(std::int64_t turn, const std::vector<int>& split,
                                 const std::vector<Workplace>& ranks) {
  const auto size = std::ssize(ranks);
  STEPWELL_CHECK(turn >= 0 && std::ssize(split) == size + 1);
  const bool one_host =
      std::ranges::all_of(ranks, [&](const Workplace& rank) { return rank.host == ranks[0].host; });
  const auto independent = [&](int first, int second) {
    return first != second && ranks[first].processor == ranks[second].processor &&
           (one_host || ranks[first].host != ranks[second].host);
  };
  const std::int64_t round = turn / size;
  for (std::int64_t skipped = 0; skipped < size; ++skipped) {
    const auto owner = static_cast<int>((turn + skipped) % size);
    const int lanes = split[owner + 1] - split[owner];
    std::optional<Audit> audit;
    for (std::int64_t distance = 0; distance < size && lanes > 0; ++distance) {
      const auto other = static_cast<int>((owner + round + distance) % size);
      if (!independent(owner, other)) continue;
      if (!audit) {
        audit = {split[owner] + static_cast<int>(round % lanes), owner, other};
      } else if (independent(audit->checker, other)) {
        audit->arbiter = other;
        break;
      }
    }
    if (audit) return audit;
  }
  return std::nullopt;
}

Problem judge_audit(const Audit& audit, const AuditResults& results, const Roster& roster,
                    std::int64_t step) {
  STEPWELL_CHECK(results.owner != results.checker);
  const std::string lane = fmt::format("lane {} at step {}", audit.lane, step);
  const auto blame = [&](std::vector<int> culprits, const std::string& finding) {
    std::ranges::sort(culprits);
    return Problem{
        ErrorCode::kRankFailed,
        fmt::format("{}. {}, and so are their checkpoints: check the hardware, and roll back to "
                    "before it went wrong",
                    finding, kEarlierAreSuspect),
        std::move(culprits)};
  };
  const auto wrong = [&](int rank, std::string_view evidence) {
    return blame({rank},
                 fmt::format("{} computed {} wrongly: {}", roster.name(rank), lane, evidence));
  };
  const auto give_up = [&](const std::string& finding) {
    return Problem{
        ErrorCode::kFailed,
        fmt::format("auditing stops, as {}. A lane's gradient must follow from the state "
                    "and the lane alone, so use deterministic kernels, and seed what it "
                    "draws by its step and index",
                    finding)};
  };

  const bool owner_repeats = results.owner == results.owner_again;
  const bool checker_repeats = results.checker == results.checker_again;
  // Where three results of four agree to the bit, the fourth is a fault and not the program's way.
  if (owner_repeats != checker_repeats) {
    const std::string& steady = owner_repeats ? results.owner : results.checker;
    if (steady == (owner_repeats ? results.checker_again : results.owner_again)) {
      return wrong(owner_repeats ? audit.checker : audit.owner,
                   "its second try differs, and has another rank's bits");
    }
  }
  if (!owner_repeats || !checker_repeats) {
    return give_up(fmt::format("{} cannot repeat its own result for {}",
                               roster.name(owner_repeats ? audit.checker : audit.owner), lane));
  }
  if (!results.arbiter) {
    return blame({audit.owner, audit.checker},
                 fmt::format("{} or {} computes wrongly: they get other bits for {}, and there is "
                             "no third to decide",
                             roster.name(audit.owner), roster.name(audit.checker), lane));
  }
  if (results.arbiter != results.owner && results.arbiter != results.checker) {
    return give_up(fmt::format("three ranks each get other bits for {}", lane));
  }
  return wrong(results.arbiter == results.owner ? audit.checker : audit.owner,
               "two other ranks agree on other bits");
}

}  // namespace stepwell
