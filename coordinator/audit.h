#pragma once

#include "coordinator/messages.h"
#include "coordinator/roster.h"

// Who computes a lane again, and what their results mean.
namespace stepwell {

// Where a rank computes. Equal numbers stand for equal hosts, and for equal types of processor.
struct Workplace {
  int host = 0;
  int processor = 0;
};

struct Audit {
  int lane = 0;
  int owner = 0;
  int checker = 0;
  std::optional<int> arbiter{};

  // The same on every rank. One `turn` after another goes through all ranks and their lanes. The
  // checker and the arbiter have the owner's processor and are each on a host of their own, or in a
  // job of one host on that. Nothing if no lane has such a checker.
  [[nodiscard]] static std::optional<Audit> plan(std::int64_t turn, const std::vector<int>& split,
                                                 const std::vector<Workplace>& ranks);
};

// Hashes of one lane's gradient. The owner's and the checker's differ, so each has done it again.
struct AuditResults {
  std::string owner;
  std::string owner_again;
  std::string checker;
  std::string checker_again;
  std::optional<std::string> arbiter{};
};

// With no culprits, the program's results cannot be compared at all.
[[nodiscard]] Problem judge_audit(const Audit& audit, const AuditResults& results,
                                  const Roster& roster, std::int64_t step);

// Of a failure's message: whether it is one of those, with culprits.
[[nodiscard]] bool is_failed_audit(std::string_view message);

}  // namespace stepwell
