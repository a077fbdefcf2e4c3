#include "storage/run/log/run_state.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/error.h"
#include "base/overloaded.h"
#include "base/text.h"

namespace stepwell {
namespace {

using Checkpoints = std::vector<CheckpointRecord>;

Checkpoints::iterator locate(RunState& state, const CheckpointId& id) {
  const CheckpointRecord* found = state.find(id);
  if (found == nullptr) return state.checkpoints.end();
  return state.checkpoints.begin() + (found - state.checkpoints.data());
}

void apply_claim(RunState& state, const entry::Claim& claim) {
  if (state.claim && state.claim->owner != claim.owner) {
    state.former_owners.insert(state.claim->owner);
    state.settled.reset();
  }
  state.claim = claim;
  state.finish.reset();
  state.forgotten.clear();
  state.side_files.insert(claim.side_files.begin(), claim.side_files.end());
}

void apply_resume(RunState& state, const entry::Resume& resume) {
  if (!resume.from.empty()) state.last_from = resume.from;
  state.from_dropped = resume.from.empty() && !state.last_from.empty();
  auto later = state.checkpoints.begin();
  std::string otherwise = "a later job started afresh";
  if (resume.checkpoint) {
    later = locate(state, *resume.checkpoint);
    if (later == state.checkpoints.end()) return;
    (later++)->passed_over.clear();
    otherwise = fmt::format("a later job went back to step {}", resume.checkpoint->step);
  }
  for (; later != state.checkpoints.end(); ++later) {
    const auto reason = resume.reasons.find(later->published.id.str());
    if (reason != resume.reasons.end() && !reason->second.empty()) {
      later->passed_over = reason->second;
    } else if (later->passed_over.empty()) {
      later->passed_over = otherwise;
    }
  }
}

void apply_publish(RunState& state, const entry::Publish& publish, const LogRecord& record) {
  if (state.find(publish.id) != nullptr) return;
  state.settled = publish.id;
  state.side_files.insert(publish.side_files.begin(), publish.side_files.end());
  state.add({publish, record.sequence, record.unix_ms, {}, {}, ++state.published_count});
}

void apply_retire(RunState& state, const entry::Retire& retire) {
  auto first = state.checkpoints.end();
  for (const CheckpointId& id : retire.ids) {
    const auto found = locate(state, id);
    if (found == state.checkpoints.end()) continue;
    for (const std::string& path : found->published.uses) {
      if (--state.used_files[path] == 0) state.used_files.erase(path);
    }
    state.sequence_by_id.erase(id);
    first = std::min(first, found);
  }
  const auto retired = [&](const CheckpointRecord& checkpoint) {
    return !state.sequence_by_id.contains(checkpoint.published.id);
  };
  state.checkpoints.erase(std::remove_if(first, state.checkpoints.end(), retired),
                          state.checkpoints.end());
}

// A second score under one name is merged with the first, so that the state stays bounded.
void apply_score(RunState& state, entry::Score score) {
  const auto checkpoint = locate(state, score.id);
  if (checkpoint == state.checkpoints.end()) return;
  const auto earlier = std::ranges::find(checkpoint->scores, score.name, &entry::Score::name);
  if (earlier != checkpoint->scores.end()) {
    score.metrics.merge(earlier->metrics);
    checkpoint->scores.erase(earlier);
  }
  checkpoint->scores.push_back(std::move(score));
}

std::string what_the_run_has(const RunState& state) {
  std::vector<std::string> steps;
  for (const CheckpointRecord& checkpoint : std::views::reverse(state.checkpoints)) {
    const CheckpointId& id = checkpoint.published.id;
    steps.push_back(checkpoint.passed_over.empty() ? std::to_string(id.step)
                                                   : id.str() + " (passed over; give its id)");
  }
  if (steps.empty()) return "the run has no checkpoint yet";
  return fmt::format("the run has {} {}", steps.size() == 1 ? "step" : "steps", join(steps, ", "));
}

Error no_best(const RunState& state) {
  if (!state.claim || !state.claim->keep.best) {
    return make_error(ErrorCode::kNotFound, "no checkpoint is best, as keep.best is not set; {}",
                      what_the_run_has(state));
  }
  const Best& rule = *state.claim->keep.best;
  return make_error(
      ErrorCode::kNotFound, "no checkpoint is best, as none has a score for '{}' from {} yet; {}",
      rule.metric, rule.evaluator.empty() ? "a named evaluator" : "'" + rule.evaluator + "'",
      what_the_run_has(state));
}

}  // namespace

std::size_t CheckpointIdHash::operator()(const CheckpointId& id) const noexcept {
  return std::hash<std::string>()(id.owner) + (static_cast<std::size_t>(id.step) * 31) +
         static_cast<std::size_t>(id.attempt);
}

const entry::Score* CheckpointRecord::score_by(std::string_view name) const {
  const auto found = std::ranges::find(scores, name, &entry::Score::name);
  return found == scores.end() ? nullptr : &*found;
}

Metrics CheckpointRecord::metrics() const {
  Metrics all = published.metrics;
  for (const entry::Score& score : scores) {
    for (const auto& [name, value] : score.metrics) all[name] = value;
  }
  return all;
}

std::optional<double> CheckpointRecord::value_for(const Best& rule) const {
  for (const entry::Score& score : std::views::reverse(scores)) {
    if (!rule.evaluator.empty() && score.name != rule.evaluator) continue;
    const auto found = score.metrics.find(rule.metric);
    if (found != score.metrics.end()) return found->second;
  }
  const Metrics& own = published.metrics;
  const auto found = own.find(rule.metric);
  if (!rule.evaluator.empty() || found == own.end()) return std::nullopt;
  return found->second;
}

const CheckpointRecord* RunState::find(const CheckpointId& id) const {
  const auto found = sequence_by_id.find(id);
  if (found == sequence_by_id.end()) return nullptr;
  return &*std::ranges::lower_bound(checkpoints, found->second, {}, &CheckpointRecord::sequence);
}

const CheckpointRecord* RunState::latest() const {
  for (const CheckpointRecord& checkpoint : std::views::reverse(checkpoints)) {
    if (checkpoint.passed_over.empty()) return &checkpoint;
  }
  return nullptr;
}

const CheckpointRecord* RunState::best() const {
  if (!claim || !claim->keep.best) return nullptr;
  const Best& rule = *claim->keep.best;
  const CheckpointRecord* winner = nullptr;
  double record = 0;
  for (const CheckpointRecord& checkpoint : checkpoints) {
    const std::optional<double> value = checkpoint.value_for(rule);
    if (!checkpoint.passed_over.empty() || !value || std::isnan(*value)) continue;
    if (winner == nullptr || (rule.mode == Best::Mode::kMax ? *value > record : *value < record)) {
      winner = &checkpoint;
      record = *value;
    }
  }
  return winner;
}

const CheckpointRecord& RunState::select(std::string_view which) const {
  const std::string word = to_lower(which);
  if (word == "best") {
    if (const CheckpointRecord* found = best()) return *found;
    throw no_best(*this);
  }
  std::string missing;
  if (word == "latest") {
    if (const CheckpointRecord* found = latest()) return *found;
    missing = "latest checkpoint";
  } else if (const auto id = CheckpointId::parse(word)) {
    if (const CheckpointRecord* found = find(*id)) return *found;
    missing = "checkpoint " + word;
  } else if (const auto step = parse_integer(word); step && *step >= 0) {
    for (const CheckpointRecord& checkpoint : std::views::reverse(checkpoints)) {
      if (checkpoint.published.id.step == *step && checkpoint.passed_over.empty()) {
        return checkpoint;
      }
    }
    missing = fmt::format("checkpoint of step {}", *step);
  } else {
    throw make_error(ErrorCode::kInvalid,
                     "'{}' does not name a checkpoint; give latest, best, a step number or an id "
                     "that `stepwell ls` shows",
                     which);
  }
  throw make_error(ErrorCode::kNotFound, "there is no {}; {}", missing, what_the_run_has(*this));
}

const entry::Pin* RunState::taken_by(const std::string& evaluator, const CheckpointId& id) const {
  for (const auto& [token, pin] : pins) {
    if (!evaluator.empty() && pin.evaluator == evaluator && pin.id == id) return &pin;
  }
  return nullptr;
}

std::map<std::string, bool> RunState::awaited() const {
  std::map<std::string, bool> all = registered;
  if (!claim) return all;
  for (const std::string& name : claim->keep.evaluators) {
    if (!forgotten.contains(name)) all.try_emplace(name, false);
  }
  return all;
}

void RunState::add(CheckpointRecord checkpoint) {
  sequence_by_id[checkpoint.published.id] = checkpoint.sequence;
  for (const std::string& path : checkpoint.published.uses) ++used_files[path];
  checkpoints.push_back(std::move(checkpoint));
}

void RunState::apply(const LogRecord& record) {
  sequence = record.sequence;
  if (!record.change) {
    unknown_kinds.insert(record.unknown_kind);
    return;
  }
  std::visit(Overloaded{
                 [&](const entry::Claim& change) { apply_claim(*this, change); },
                 [&](const entry::Resume& change) { apply_resume(*this, change); },
                 [&](const entry::Publish& change) { apply_publish(*this, change, record); },
                 [&](const entry::Abandon& change) {
                   settled = change.id;
                   ++abandoned_count;
                 },
                 [&](const entry::Retire& change) { apply_retire(*this, change); },
                 [&](const entry::Finish& change) { finish = change; },
                 [&](const entry::Register& change) {
                   registered[change.name] = change.latest_only;
                   forgotten.erase(change.name);
                 },
                 [&](const entry::Unregister& change) {
                   registered.erase(change.name);
                   forgotten.insert(change.name);
                 },
                 [&](const entry::Pin& change) {
                   if (find(change.id) != nullptr) pins[change.pin] = change;
                 },
                 [&](const entry::Unpin& change) { pins.erase(change.pin); },
                 [&](const entry::Score& change) { apply_score(*this, change); },
             },
             *record.change);
}

std::optional<CheckpointId> checkpoint_of_path(std::string_view path) {
  constexpr std::string_view kSteps = "steps/";
  if (!path.starts_with(kSteps)) return std::nullopt;
  path.remove_prefix(kSteps.size());
  const std::size_t slash = path.find('/');
  if (slash == std::string_view::npos) return std::nullopt;
  return CheckpointId::parse(path.substr(0, slash));
}

}  // namespace stepwell
