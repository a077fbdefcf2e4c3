#include "storage/run/salvage/rebuild.h"

#include <algorithm>
#include <ranges>

#include "storage/run/log/log_files.h"
#include "storage/run/salvage/salvage.h"

namespace stepwell {
namespace {

// Followers know a checkpoint by the number of its entry, so it keeps that where the log tells it.
// False if the log is too short to have published them all.
bool place_in_log(RunState& state, const LogRemains& log) {
  std::map<std::string, std::int64_t> logged;
  for (const CheckpointRecord& record : log.base.checkpoints) {
    logged[record.published.id.str()] = record.sequence;
  }
  for (const auto& [sequence, record] : log.records) {
    const auto* publish = record.change ? std::get_if<entry::Publish>(&*record.change) : nullptr;
    if (publish != nullptr) logged[publish->id.str()] = sequence;
  }
  std::int64_t next = log.end + 1;
  for (CheckpointRecord& record : std::views::reverse(state.checkpoints)) {
    --next;
    if (const auto found = logged.find(record.published.id.str()); found != logged.end()) {
      next = std::min(next, found->second);
    }
    state.sequence_by_id[record.published.id] = record.sequence = next;
  }
  state.sequence = log.end;
  return next > 0;
}

// Only the owner writes a job's entries, so the last of them names it even if its claim is lost.
void find_owner(RunState& state, const LogRemains& log) {
  for (const auto& [sequence, record] : std::views::reverse(log.records)) {
    const std::string author = record.change ? author_of(*record.change) : "";
    if (author.empty()) continue;
    if (author != state.claim->owner) {
      state.former_owners.insert(state.claim->owner);
      state.claim = entry::Claim{.owner = author, .identity = state.claim->identity};
    }
    break;
  }
  state.former_owners.erase(state.claim->owner);
}

}  // namespace

std::optional<RebuiltRun> rebuild_purged_run(const std::shared_ptr<Store>& store, const Env& env,
                                             const RunState& known) {
  if (store->size(entry_key(1))) return std::nullopt;
  const std::vector<ListItem> folders = store->list("steps", {});
  LogRemains log = read_log_remains(*store, env);
  if (!log.only_gaps || log.end_checksum.empty() || log.end <= known.sequence ||
      (!known.run_id.empty() && known.run_id != log.run_id)) {
    return std::nullopt;
  }
  log.may_lack_tail = false;
  RunState state = salvage_from(store, env, folders, log).state;
  if (state.checkpoints.empty() || !place_in_log(state, log)) return std::nullopt;
  find_owner(state, log);
  // Later folders may never have been published, as those of a job that was replaced.
  state.apply({log.end, 0, entry::Resume{"", checkpoint_of_path(log.end_latest + '/')}, {}});
  return RebuiltRun{std::move(state), std::move(log.end_checksum)};
}

}  // namespace stepwell
