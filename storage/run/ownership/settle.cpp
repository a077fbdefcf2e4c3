#include "storage/run/ownership/settle.h"

#include <algorithm>

namespace stepwell {
namespace {

// Files that landed after their run was deleted would pass for a run that has lost its log, and
// keep a new one from the name. If the run's other folders are there, it is such a run.
void withdraw(Store& store, const RunState& state, const CheckpointId& id) {
  const auto is_other_of_run = [&](const ListItem& item) {
    const auto other = CheckpointId::parse(item.name);
    return other && *other != id &&
           (other->owner == id.owner || state.former_owners.contains(other->owner));
  };
  if (state.find(id) != nullptr || std::ranges::any_of(store.list("steps", {}), is_other_of_run))
    return;
  std::vector<std::string> keys;
  for (const ListItem& item : store.list(id.folder(), {.recursive = true})) {
    keys.push_back(id.folder() + '/' + item.name);
  }
  store.remove(keys);
  store.tidy(id.folder());
}

// To its owner, a run that was deleted or replaced is a run that it has lost.
void settle(RunLog& log, const CheckpointId& id, const RunLog::Decide& decide) {
  std::string loss;
  try {
    log.append(decide);
    return;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotFound) throw;
    loss = error.what();
  }
  try {
    withdraw(log.store(), log.state(), id);
  } catch (const Error& error) {
    loss += std::string(" (its last save stays there: ") + error.what() + ")";
  }
  throw Error(ErrorCode::kNotOwner, loss);
}

}  // namespace

int publish_checkpoint(RunLog& log, const entry::Publish& publish) {
  int writer = publish.writer;
  settle(log, publish.id, [&](const RunState& state) -> std::optional<entry::Change> {
    const CheckpointRecord* published = state.find(publish.id);
    if (published == nullptr) return publish;
    writer = published->published.writer;
    return std::nullopt;
  });
  return writer;
}

std::optional<int> abandon_checkpoint(RunLog& log, const entry::Abandon& abandon) {
  std::optional<int> writer;
  settle(log, abandon.id, [&](const RunState& state) -> std::optional<entry::Change> {
    if (const CheckpointRecord* published = state.find(abandon.id)) {
      writer = published->published.writer;
      return std::nullopt;
    }
    state.require_owner(abandon.id.owner);
    if (state.is_dead(abandon.id)) return std::nullopt;
    return abandon;
  });
  return writer;
}

}  // namespace stepwell
