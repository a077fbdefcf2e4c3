#include "storage/run/salvage/revive.h"

#include <algorithm>
#include <ranges>

#include "storage/run/checkpoint/checkpoint_reader.h"
#include "storage/run/checkpoint/seal.h"

namespace stepwell {
namespace {

std::optional<entry::Publish> read_if_whole(const std::shared_ptr<Store>& store, const Env& env,
                                            const std::string& run_id, const CheckpointId& id) {
  try {
    CheckpointReader reader(store, env, id, "");
    if (reader.manifest().run_id != run_id) return std::nullopt;
    for (std::size_t file = 0; file < reader.manifest().files.size(); ++file) {
      env.clock->sleep(Duration::zero());  // where an interruption shows
      reader.verify_file(file);
    }
    return publish_entry(reader.manifest(), reader.manifest_text(), 0);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDamaged) throw;
    return std::nullopt;
  }
}

}  // namespace

void revive_predecessor(const std::shared_ptr<Store>& store, const Env& env, const LogRemains& log,
                        Salvage& salvage) {
  RunState& state = salvage.state;
  if (state.latest() == nullptr) return;
  const std::int64_t latest = state.latest()->published.id.step;
  std::multimap<std::int64_t, CheckpointId> by_step;
  for (const LeftOut& left : salvage.left) {
    const std::optional<CheckpointId> id = CheckpointId::parse(left.id);
    if (id && id->step < latest &&
        (left.cause == LeftOut::Cause::kRetired || log.base.is_dead(*id))) {
      by_step.emplace(id->step, *id);
    }
  }
  if (by_step.empty()) return;
  const std::int64_t oldest = by_step.begin()->first;
  for (const CheckpointRecord& record : state.checkpoints) {
    const CheckpointId& id = record.published.id;
    if (record.passed_over.empty() && id.step >= oldest) by_step.emplace(id.step, id);
  }
  for (const CheckpointId& id : by_step | std::views::values | std::views::reverse) {
    const std::optional<entry::Publish> publish = read_if_whole(store, env, log.run_id, id);
    if (!publish) continue;
    if (state.find(id) != nullptr) return;
    env.log.warn("the log has retired {}, but no later checkpoint is whole, so it is kept",
                 id.str());
    std::erase_if(salvage.left, [&](const LeftOut& left) { return left.id == id.str(); });
    std::vector<CheckpointRecord> records = std::exchange(state.checkpoints, {});
    const auto later = std::ranges::find_if(records, [&](const CheckpointRecord& record) {
      return record.passed_over.empty() && record.published.id.step > id.step;
    });
    records.insert(later, {.published = *publish, .unix_ms = later->unix_ms});
    state.used_files.clear();
    for (CheckpointRecord& record : records) {
      record.sequence = ++state.sequence;
      state.add(std::move(record));
    }
    return;
  }
}

}  // namespace stepwell
