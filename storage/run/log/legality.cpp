// Which changes may be appended to a log in a given state.
#include <tuple>

#include "base/error.h"
#include "base/overloaded.h"
#include "storage/run/log/run_state.h"

namespace stepwell {
namespace {

using Refusal = std::optional<Error>;

bool is_settled(const RunState& state, const CheckpointId& id) {
  return state.settled &&
         std::tie(id.step, id.attempt) <= std::tie(state.settled->step, state.settled->attempt);
}

Refusal unless_owner(const RunState& state, const std::string& owner) {
  if (!state.claim) return Error(ErrorCode::kNotOwner, "this job has not claimed the run");
  if (state.claim->owner == owner) return std::nullopt;
  return make_error(ErrorCode::kNotOwner,
                    "this job was replaced: the run now belongs to {}; what this job published "
                    "before is safe",
                    state.claim->process.str());
}

Refusal unless_active(const RunState& state, const std::string& owner) {
  if (Refusal refusal = unless_owner(state, owner)) return refusal;
  if (!state.finish) return std::nullopt;
  return Error(ErrorCode::kNotOwner, "this job has finished and given up the run");
}

Refusal unless_live(const RunState& state, const CheckpointId& id) {
  if (state.find(id) != nullptr) return std::nullopt;
  return make_error(ErrorCode::kRetired, "checkpoint {} has been retired", id.str());
}

Refusal unless_open(const RunState& state, const CheckpointId& id) {
  if (Refusal refusal = unless_active(state, id.owner)) return refusal;
  if (!is_settled(state, id)) return std::nullopt;
  return make_error(ErrorCode::kFailed, "the save {} is over: it was {}", id.str(),
                    state.find(id) != nullptr ? "published" : "abandoned, or overtaken");
}

Refusal check(const RunState& state, const entry::Publish& publish) {
  if (Refusal refusal = unless_open(state, publish.id)) return refusal;
  // A copy brings shared files along, and nothing is collected until it has finished.
  if (state.is_copy()) return std::nullopt;
  for (const std::string& path : publish.uses) {
    const auto holder = checkpoint_of_path(path);
    if (state.used_files.contains(path) || (holder && state.find(*holder) != nullptr)) continue;
    return make_error(ErrorCode::kRetired,
                      "the save {} uses {}, which no checkpoint holds any more", publish.id.str(),
                      path);
  }
  return std::nullopt;
}

Refusal check(const RunState& state, const entry::Retire& retire) {
  if (!retire.owner.empty()) {
    if (Refusal refusal = unless_owner(state, retire.owner)) return refusal;
  }
  for (const CheckpointId& id : retire.ids) {
    if (Refusal refusal = unless_live(state, id)) return refusal;
    for (const auto& [token, pin] : state.pins) {
      if (pin.id != id) continue;
      return make_error(ErrorCode::kFailed, "checkpoint {} is pinned by {}", id.str(), pin.reader);
    }
  }
  return std::nullopt;
}

Refusal check(const RunState& state, const entry::Pin& wanted) {
  if (state.pins.contains(wanted.pin)) {
    return make_error(ErrorCode::kFailed, "the pin {} is held already", wanted.pin);
  }
  if (Refusal refusal = unless_live(state, wanted.id)) return refusal;
  if (wanted.evaluator.empty() || state.is_free_for(wanted.evaluator, wanted.id))
    return std::nullopt;
  return make_error(ErrorCode::kFailed, "another evaluator named {} has taken checkpoint {}",
                    wanted.evaluator, wanted.id.str());
}

}  // namespace

std::optional<Error> RunState::forbids(const entry::Change& change) const {
  if (!claim && !std::holds_alternative<entry::Claim>(change)) {
    return Error(ErrorCode::kFailed, "there is no run: no job has claimed this location");
  }
  return std::visit(
      Overloaded{
          [&](const entry::Claim& next) -> Refusal {
            const bool repeats = claim && claim->owner == next.owner;
            if (repeats ? is_copy() && !next.copy_of.empty()
                        : !former_owners.contains(next.owner)) {
              return std::nullopt;
            }
            return make_error(ErrorCode::kFailed, "the owner token {} was used before", next.owner);
          },
          [&](const entry::Resume& resume) -> Refusal {
            if (Refusal refusal = unless_active(*this, resume.owner)) return refusal;
            return resume.checkpoint ? unless_live(*this, *resume.checkpoint) : std::nullopt;
          },
          [&](const entry::Publish& publish) { return check(*this, publish); },
          [&](const entry::Abandon& abandon) { return unless_open(*this, abandon.id); },
          [&](const entry::Retire& retire) { return check(*this, retire); },
          [&](const entry::Finish& end) { return unless_active(*this, end.owner); },
          [&](const entry::Pin& pin) { return check(*this, pin); },
          [&](const entry::Score& score) { return unless_live(*this, score.id); },
          [](const entry::Register&) { return Refusal(); },
          [](const entry::Unregister&) { return Refusal(); },
          [](const entry::Unpin&) { return Refusal(); },
      },
      change);
}

bool RunState::is_free_for(const std::string& evaluator, const CheckpointId& id) const {
  const CheckpointRecord* record = find(id);
  return taken_by(evaluator, id) == nullptr &&
         (record == nullptr || record->score_by(evaluator) == nullptr);
}

void RunState::require_owner(const std::string& owner) const {
  if (const Refusal refusal = unless_owner(*this, owner)) throw Error(*refusal);
}

bool RunState::is_dead(const CheckpointId& id) const {
  if (!claim || find(id) != nullptr) return false;
  if (id.owner != claim->owner) return former_owners.contains(id.owner);
  return (finish && !is_copy()) || is_settled(*this, id);
}

}  // namespace stepwell
