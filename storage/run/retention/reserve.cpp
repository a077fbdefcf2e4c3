#include "storage/run/retention/reserve.h"

#include "storage/run/log/log_files.h"
#include "storage/run/retention/plan.h"

namespace stepwell {
namespace {

bool needs_reserve(const RunState& run) {
  if (!run.finish || run.finish->outcome != entry::Finish::Outcome::kCompleted) return true;
  const RetentionPlan plan = plan_retention(run, true, std::nullopt);
  return plan.held_back || !plan.retire.empty();
}

}  // namespace

void tend_reserve(Store& store, const RunState& run) {
  if (needs_reserve(run)) return keep_reserve(store);
  try {
    release_reserve(store);
  } catch (const Error& error) {
    // It only takes space, and the next collection tries again.
    if (error.code() == ErrorCode::kInterrupted) throw;
  }
}

}  // namespace stepwell
