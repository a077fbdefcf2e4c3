#include "storage/run/ownership/settle.h"

namespace stepwell {
namespace {

// To its owner, a run that was deleted or replaced is a run that it has lost.
void append_as_owner(RunLog& log, const RunLog::Decide& decide) {
  try {
    log.append(decide);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotFound) throw;
    throw Error(ErrorCode::kNotOwner, error.what());
  }
}

}  // namespace

int publish_checkpoint(RunLog& log, const entry::Publish& publish) {
  int writer = publish.writer;
  append_as_owner(log, [&](const RunState& state) -> std::optional<entry::Change> {
    const CheckpointRecord* published = state.find(publish.id);
    if (published == nullptr) return publish;
    writer = published->published.writer;
    return std::nullopt;
  });
  return writer;
}

std::optional<int> abandon_checkpoint(RunLog& log, const entry::Abandon& abandon) {
  std::optional<int> writer;
  append_as_owner(log, [&](const RunState& state) -> std::optional<entry::Change> {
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
