#include "tools/sweep/plan.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/error.h"
#include "base/hash.h"
#include "base/machine.h"
#include "launch/child.h"
#include "storage/stores/store.h"
#include "tools/config/config.h"
#include "tools/sweep/space.h"

namespace stepwell::sweep {
namespace {

// What the sweep itself reads from a config.
constexpr auto kSweepsOwnKeys =
    std::to_array<std::string_view>({"run", "timeouts.owner", "timeouts.rank"});

// The evaluator that the example config waits for. Trials do its work themselves.
constexpr std::string_view kValidationEvaluator = "validation";

bool is_file_key(std::string_view key) {
  return key.starts_with("data.train.") || key.starts_with("data.test.");
}

// A built-in trial keeps its best checkpoint, by its own scores.
Settings settings_of_trial(const config::Config& config) {
  Settings settings = config.resolved;
  const Keep& keep = config.run.keep;
  if (!keep.best) settings["keep.best.metric"] = "accuracy";
  if (keep.best && keep.best->evaluator == kValidationEvaluator) {
    settings.erase("keep.best.evaluator");
  }
  std::vector<std::string> others;
  for (const std::string& name : keep.evaluators) {
    if (name != kValidationEvaluator) others.push_back(config::yaml_quoted(name));
  }
  settings["keep.evaluators"] = fmt::format("[{}]", fmt::join(others, ", "));
  return settings;
}

void check_trial_can_run(const config::Config& config) {
  if (config.validation == 0) {
    throw invalid("trials are scored on the validation split; add data.validation=0.1");
  }
  for (const auto& file : {config.train_files.inputs, config.train_files.labels}) {
    if (access(file.c_str(), R_OK) == 0) continue;
    throw invalid("cannot read {}: {}", file.string(), errno_text(errno));
  }
}

class SweepPlanner {
 public:
  explicit SweepPlanner(const SweepRequest& request) : request_(request) {
    std::vector<std::string> words = request.overrides;
    file_ = request.config;
    const bool is_override =
        file_.starts_with("run=") || file_.starts_with("sweep") || file_.starts_with("timeouts.");
    if (!built_in() && is_override && file_.find('=') != std::string::npos) {
      words.insert(words.begin(), std::exchange(file_, ""));
    } else {
      text_ = config::read_config_file(file_);
      own_.add_document(text_, file_, {}, config::Fields::Unknown::kIgnore);
      space_.add_document(*config::parse_yaml(text_, file_), file_);
    }
    for (const std::string& word : words) add_override(word);
  }

  SweepPlan plan() {
    using namespace std::chrono_literals;
    if (!built_in() && request_.command[0].find('{') == std::string::npos) {
      launch::require_program(request_.command[0]);
    }
    if (!own_.has("run")) {
      throw invalid("say where the trials go, with `run: runs/a` or the argument run=runs/a");
    }
    const Env env = Env::system();
    root_ = open_store(own_.location("run"), env);
    plan_.jobs = request_.jobs;
    plan_.root = root_->url("");
    Duration timeout = 30s;
    own_.duration("timeouts.owner", timeout, 100ms);
    own_.duration("timeouts.rank", plan_.rank_timeout, 100ms);
    const std::string array = environment_variable("SLURM_ARRAY_JOB_ID").value_or("");
    plan_.in_array = !array.empty();
    const std::string sweep =
        plan_.in_array ? fmt::format("array {} of {}", array,
                                     environment_variable("SLURM_CLUSTER_NAME").value_or(""))
                       : env.random_hex(16);

    std::set<std::string> names;
    for (const SweepPoint& point : points()) {
      TrialOrder order{.index = static_cast<int>(plan_.trials.size()),
                       .root = plan_.root,
                       .built_in = built_in(),
                       .sweep = sweep,
                       .timeout = timeout};
      for (const auto& [key, value] : point) order.params[key] = as_param(value.text);
      built_in() ? fill_built_in(order, point) : fill_command(order, point);
      if (names.insert(order.name).second) plan_.trials.push_back(std::move(order));
    }
    const auto refused = [](const TrialOrder& order) { return !order.refusal.empty(); };
    if (std::ranges::all_of(plan_.trials, refused)) {
      throw Error(ErrorCode::kInvalid, plan_.trials.front().refusal);
    }
    return std::move(plan_);
  }

 private:
  [[nodiscard]] bool built_in() const { return request_.command.empty(); }

  void add_override(const std::string& word) {
    if (space_.add_override(word)) return;
    const std::string key = word.substr(0, word.find('='));
    if (std::ranges::count(kSweepsOwnKeys, key) > 0) {
      own_.add_override(word);
    } else if (!built_in()) {
      throw invalid(
          "the argument '{:.80}' means nothing with a command; sweep it, as in 'sweep.{:.80}=[1, "
          "2]', or put it after `--`",
          word, key);
    }
    overrides_.push_back(word);
  }

  [[nodiscard]] std::vector<SweepPoint> points() const {
    if (request_.trials) return space_.sample(*request_.trials, request_.seed.value_or(0));
    if (request_.seed) throw invalid("--seed applies only with --trials");
    return space_.grid();
  }

  void fill_command(TrialOrder& order, const SweepPoint& point) const {
    Settings as_written;
    for (const auto& [key, value] : point) as_written[key] = value.text;
    order.name = trial_name(order.params);
    order.words = command_words(request_.command, as_written, {{"run", root_->url(order.name)}});
    // Only a hash, since a command can hold a secret.
    order.recipe["command"] = hash_text(fmt::to_string(fmt::join(request_.command, "\n"))).tagged();
  }

  [[nodiscard]] std::string override_for(const std::string& key, const SweptValue& value) const {
    for (const std::string& word : overrides_) {
      if (!word.starts_with(key + '=')) continue;
      throw invalid(
          "{0} is both swept and set by an argument; add sweep.{0}=null to fix "
          "it at that value",
          key);
    }
    if (!is_file_key(key) || !value.from_file || value.text.starts_with('~')) {
      return fmt::format("{}={}", key, value.yaml);
    }
    const std::filesystem::path path = std::filesystem::path(file_).parent_path() / value.text;
    return fmt::format("{}={}", key, config::yaml_quoted(path.string()));
  }

  // The trial gets every key as an argument, so that editing the file cannot change a sweep midway.
  void fill_built_in(TrialOrder& order, const SweepPoint& point) {
    std::vector<std::string> overrides = overrides_;
    for (const auto& [key, value] : point) overrides.push_back(override_for(key, value));
    Settings settings;
    try {
      const config::Config config = config::parse_config(text_, file_, overrides);
      // In one spelling, so that 1e-3 and 0.001 are the same trial.
      for (auto& [key, text] : order.params) {
        const auto resolved = config.resolved.find(key);
        if (resolved != config.resolved.end() && !resolved->second.starts_with('"')) {
          text = resolved->second;
        }
      }
      check_trial_can_run(config);
      settings = settings_of_trial(config);
      order.recipe = config::run_options(config, 1).identity;
      plan_.threads = std::max(plan_.threads, config.threads);
    } catch (const Error& error) {
      order.refusal = error.what();
    }
    order.name = trial_name(order.params);
    order.words = {"train", std::string(config::kNoConfigFile), "--validate",
                   "run=" + root_->url(order.name)};
    for (const auto& [key, value] : settings) {
      order.words.push_back(fmt::format("{}={}", key, value));
      if (may_change_in_trial(key)) order.recipe[key] = value;
    }
  }

  const SweepRequest& request_;
  std::string file_;
  std::string text_;
  config::Fields own_{kSweepsOwnKeys};
  SweepSpace space_;
  std::vector<std::string> overrides_;
  std::shared_ptr<Store> root_;
  SweepPlan plan_;
};

}  // namespace

SweepPlan plan_sweep(const SweepRequest& request) { return SweepPlanner(request).plan(); }

// `train` then goes on to the new length, or compares the data's fingerprints.
bool may_change_in_trial(const std::string& key) {
  return key == "train.steps" || key == "train.epochs" || key.starts_with("data.train.");
}

}  // namespace stepwell::sweep
