// Which metric ranks the trials, and in which direction.
#include "tools/trials/rule.h"

#include <algorithm>
#include <array>

#include "base/words.h"
#include "tools/trials/survey.h"

namespace stepwell {
namespace {

// Those that are surely on held-out data come first.
constexpr auto kUsualMetrics = std::to_array<std::string_view>(
    {"val_accuracy", "val_acc", "eval_accuracy", "val_loss", "eval_loss", "accuracy", "loss"});

constexpr auto kLowerIsBetter = std::to_array<std::string_view>(
    {"loss", "error", "err", "perplexity", "ppl", "nll", "mse", "rmse", "mae", "wer", "cer"});

// The different keep.best rules among the runs; with a `metric`, only those about it.
std::vector<Best> kept_rules(const std::vector<SurveyedTrial>& trials, const std::string& metric) {
  std::vector<Best> rules;
  for (const SurveyedTrial& found : trials) {
    if (!found.run.claim || !found.run.claim->keep.best) continue;
    const Best& rule = *found.run.claim->keep.best;
    if (!metric.empty() && rule.metric != metric) continue;
    const auto same = std::ranges::find_if(rules, [&](const Best& known) {
      return known.metric == rule.metric && known.mode == rule.mode;
    });
    if (same == rules.end()) {
      rules.push_back(rule);
    } else if (same->evaluator != rule.evaluator) {
      same->evaluator.clear();
    }
  }
  return rules;
}

std::string usual_metric(std::set<std::string> names) {
  for (const std::string_view name : kUsualMetrics) {
    if (names.contains(std::string(name))) return std::string(name);
  }
  // The test split never chooses, and the training loss only if there is nothing else.
  std::erase_if(names, [](const std::string& name) { return name.starts_with("test"); });
  if (names.size() > 1) names.erase("train_loss");
  return names.size() == 1 ? *names.begin() : "";
}

}  // namespace

Best::Mode mode_by_name(std::string_view metric) {
  const std::string name = to_lower(metric);
  if (name.ends_with("loss")) return Best::Mode::kMin;
  for (const std::string_view word : split(name, "_-./@ ")) {
    if (std::ranges::count(kLowerIsBetter, word) > 0) return Best::Mode::kMin;
  }
  return Best::Mode::kMax;
}

std::set<std::string> metric_names(const std::vector<SurveyedTrial>& trials) {
  std::set<std::string> names;
  for (const SurveyedTrial& found : trials) {
    for (const auto& [name, value] : found.trial.metrics) names.insert(name);
    for (const CheckpointRecord& checkpoint : found.run.checkpoints) {
      for (const auto& [name, value] : checkpoint.metrics()) names.insert(name);
    }
  }
  return names;
}

std::optional<Best> choose_rule(const std::vector<SurveyedTrial>& trials,
                                const RankOptions& options) {
  const std::vector<Best> kept = kept_rules(trials, options.metric);
  if (kept.size() > 1 && (options.metric.empty() || !options.mode)) return std::nullopt;
  Best rule;
  if (kept.size() == 1) {
    rule = kept.front();
  } else {
    rule.metric = options.metric.empty() ? usual_metric(metric_names(trials)) : options.metric;
    if (rule.metric.empty()) return std::nullopt;
    rule.mode = mode_by_name(rule.metric);
  }
  if (options.mode) rule.mode = *options.mode;
  if (!options.evaluator.empty()) rule.evaluator = options.evaluator;
  return rule;
}

}  // namespace stepwell
