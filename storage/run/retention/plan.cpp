#include "storage/run/retention/plan.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "base/text.h"

namespace stepwell {
namespace {

// Counts what each evaluator has yet to score, from the newest checkpoint back.
class Backlogs {
 public:
  explicit Backlogs(const RunState& state) : limit_(state.claim->keep.unscored) {
    // One that wants only the latest needs nothing that is not kept anyway.
    for (const auto& [name, latest_only] : state.awaited()) {
      if (!latest_only) counts_[name] = 0;
    }
  }

  bool hold(const CheckpointRecord& checkpoint) {
    bool held = false;
    for (auto& [name, count] : counts_) {
      if (checkpoint.score_by(name) == nullptr && ++count <= limit_) held = true;
    }
    return held;
  }

  [[nodiscard]] std::string lacking(const CheckpointRecord& checkpoint) const {
    std::vector<std::string> names;
    for (const auto& [name, count] : counts_) {
      if (checkpoint.score_by(name) == nullptr) names.push_back(name);
    }
    return join(names, ", ", names.size());
  }

 private:
  std::int64_t limit_;
  std::map<std::string, std::int64_t> counts_;
};

// The first checkpoint at or after each multiple of `every`. Saves by the epoch or the clock hardly
// ever fall on one.
std::set<std::int64_t> milestone_sequences(const RunState& state, std::int64_t every) {
  std::set<std::int64_t> sequences;
  if (every <= 0) return sequences;
  std::set<std::int64_t> reached{0};
  for (const CheckpointRecord& checkpoint : state.checkpoints) {
    const std::int64_t step = checkpoint.published.id.step;
    if (!checkpoint.passed_over.empty()) continue;
    if (reached.insert(step / every).second || step % every == 0) {
      sequences.insert(checkpoint.sequence);
    }
  }
  return sequences;
}

}  // namespace

RetentionPlan plan_retention(const RunState& state, bool drop_passed_over,
                             const std::optional<CheckpointId>& spare) {
  RetentionPlan plan;
  if (!state.claim) return plan;
  const Keep& keep = state.claim->keep;
  if (keep.last == Keep::kAll && !drop_passed_over) return plan;

  const CheckpointRecord* best = state.best();
  const std::set<std::int64_t> milestones = milestone_sequences(state, keep.every);
  Backlogs backlogs(state);
  std::int64_t newer = 0;
  for (const CheckpointRecord& checkpoint : std::views::reverse(state.checkpoints)) {
    const CheckpointId& id = checkpoint.published.id;
    const bool normal = checkpoint.passed_over.empty();
    if (normal) {
      const bool awaited = backlogs.hold(checkpoint);
      const bool recent = keep.last == Keep::kAll || newer++ < std::max<std::int64_t>(keep.last, 1);
      const bool milestone = milestones.contains(checkpoint.sequence);
      if (recent || milestone || &checkpoint == best || id == spare) continue;
      plan.held_back = plan.held_back || awaited;
      if (awaited) continue;
    } else if (!drop_passed_over) {
      continue;
    }
    const std::size_t pins_before = plan.pins.size();
    for (const auto& [token, pin] : state.pins) {
      if (pin.id == id) plan.pins.push_back(token);
    }
    if (plan.pins.size() > pins_before) {
      plan.held_back = true;
      continue;
    }
    plan.retire.push_back(id);
    std::string lacking = normal ? backlogs.lacking(checkpoint) : "";
    if (!lacking.empty()) plan.unscored[id.str()] = std::move(lacking);
  }
  std::ranges::reverse(plan.retire);
  return plan;
}

}  // namespace stepwell
