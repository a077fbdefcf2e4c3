#include "tools/trials/survey.h"

#include <algorithm>

#include "base/machine.h"
#include "base/parallel.h"
#include "storage/run/log/run_log.h"
#include "storage/run/ownership/claim.h"
#include "tools/trials/folder_store.h"
#include "tools/trials/record.h"

namespace stepwell {
namespace {

using TrialState = Trial::State;

// Enough to hide the delay of a bucket or a network file system.
constexpr int kRemoteReaders = 16;

void note_if_gone(Trial& trial, const entry::Process& process, const entry::Process& self) {
  if (trial.state != TrialState::kRunning || !is_known_dead(process, self)) return;
  trial.state = TrialState::kStopped;
  trial.message = process.str() + " is gone";
}

void take_run_state(Trial& trial, const RunState& run, const entry::Process& self) {
  using Outcome = entry::Finish::Outcome;
  if (!run.finish) return note_if_gone(trial, run.claim->process, self);
  trial.state = run.finish->outcome == Outcome::kCompleted ? TrialState::kCompleted
                : run.finish->outcome == Outcome::kStopped ? TrialState::kStopped
                                                           : TrialState::kFailed;
  if (trial.state == TrialState::kFailed) trial.message = run.finish->message;
}

void read_trial(SurveyedTrial& found, const Env& env, const entry::Process& self) {
  Trial& trial = found.trial;
  const std::optional<TrialRecord> record = read_trial_record(*found.store);
  RunLog log(found.store, env);
  found.run = log.refresh();
  if (found.run.claim) take_run_state(trial, found.run, self);
  if (record) {
    found.swept = true;
    trial.params = record->params;
    trial.metrics = record->metrics;
    // The sweep has the last word, unless a job is training the run now.
    if (!found.run.claim || trial.state != TrialState::kRunning) {
      trial.state = record->state;
      trial.message = record->message;
      note_if_gone(trial, record->process, self);
    }
  }
  if (const std::optional<Error> damage = log.damage()) throw Error(*damage);
}

std::optional<SurveyedTrial> survey_one(const std::shared_ptr<Store>& root, const std::string& name,
                                        const Env& env, const entry::Process& self) {
  SurveyedTrial found{.trial = {.name = name}, .store = folder_store(root, name, Syncing::kNo)};
  found.trial.run = found.store->url("");
  try {
    read_trial(found, env, self);
    if (!found.run.claim && !found.swept) return std::nullopt;
  } catch (const Error& error) {
    const ErrorCode code = error.code();
    if (code == ErrorCode::kNotFound) return std::nullopt;  // deleted meanwhile
    if (code != ErrorCode::kDamaged && code != ErrorCode::kDenied &&
        code != ErrorCode::kUnsupported) {
      throw;
    }
    found.trial.state = TrialState::kDamaged;
    found.trial.message = error.what();
  }
  return found;
}

// For runs that no sweep made.
void infer_params(std::vector<SurveyedTrial>& trials) {
  std::map<std::pair<std::string, std::string>, std::size_t> uses;
  std::size_t runs = 0;
  for (const SurveyedTrial& found : trials) {
    if (!found.run.claim) continue;
    ++runs;
    for (const auto& setting : found.run.claim->identity) ++uses[setting];
  }
  for (SurveyedTrial& found : trials) {
    if (found.swept || !found.run.claim) continue;
    for (const auto& setting : found.run.claim->identity) {
      if (uses[setting] < runs) found.trial.params.insert(setting);
    }
  }
}

}  // namespace

std::vector<SurveyedTrial> survey_trials(const std::shared_ptr<Store>& root, const Env& env) {
  const entry::Process self = this_process();
  std::vector<ListItem> items = root->list("", {});
  std::erase_if(items, [&](const ListItem& item) {
    // On a disk, what is not listed as a folder may be a link to one.
    return !is_valid_key(item.name) || (!item.is_folder && !root->is_local());
  });
  const bool near = root->is_local() && root->absence_lag() == Duration::zero();
  std::vector<std::optional<SurveyedTrial>> each(items.size());
  run_in_parallel(*env.clock, items.size(),
                  near ? std::min(usable_processors(), kRemoteReaders) : kRemoteReaders,
                  [&](std::uint64_t index, const Clock& /*clock*/) {
                    each[index] = survey_one(root, items[index].name, env, self);
                  });
  std::vector<SurveyedTrial> trials;
  for (std::optional<SurveyedTrial>& found : each) {
    if (found) trials.push_back(std::move(*found));
  }
  if (trials.empty()) {
    if (std::optional<SurveyedTrial> itself = survey_one(root, "", env, self)) {
      itself->trial.name = itself->trial.run.substr(itself->trial.run.rfind('/') + 1);
      trials.push_back(std::move(*itself));
    }
  }
  infer_params(trials);
  return trials;
}

}  // namespace stepwell
