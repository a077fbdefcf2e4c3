#include <fmt/format.h>
#include <stepwell/reader.h>
#include <stepwell/run.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/logger.h"
#include "base/text.h"
#include "base/words.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "models/batches.h"
#include "models/mlp.h"
#include "tools/config/config.h"

namespace stepwell::cli {
namespace {

// Read from the tensors, which are what has to fit.
Shape layer_widths(const Checkpoint& checkpoint) {
  const std::vector<TensorInfo> tensors = checkpoint.tensors();
  Shape widths;
  for (int layer = 0;; layer += 2) {
    const auto weight =
        std::ranges::find(tensors, fmt::format("{}.weight", layer), &TensorInfo::name);
    if (weight == tensors.end() || weight->shape.size() != 2 || element_count(weight->shape) == 0)
      return widths;
    if (widths.empty()) widths.push_back(weight->shape[1]);
    widths.push_back(weight->shape[0]);
  }
}

// Scores checkpoints on one split. The data stays loaded while they come from one config.
class Scorer {
 public:
  Scorer(bool test, std::vector<std::string> overrides)
      : test_(test), overrides_(std::move(overrides)) {}

  void prepare(const Checkpoint& checkpoint) {
    Settings metadata = checkpoint.metadata();
    const Shape widths = layer_widths(checkpoint);
    if (!metadata.contains(config::kInputsMetadata) || widths.empty()) {
      throw invalid(
          "checkpoint {} was not made by `stepwell train`; score other models with `stepwell watch "
          "RUN -- CMD`",
          checkpoint.info().id);
    }
    const std::string source = metadata[config::kConfigMetadata] +
                               metadata[config::kInputsMetadata] +
                               metadata[config::kLabelsMetadata];
    if (source == source_) return;
    const config::Config config =
        config::parse_saved_config(metadata[config::kConfigMetadata], overrides_);
    if (test_) {
      load_test(config);
    } else {
      load_validation(config, metadata);
    }
    data_->check_fits(widths.front(), widths.back());
    model_.emplace(widths, config.seed, 1);
    source_ = source;
  }

  models::Score score(const Checkpoint& checkpoint) {
    prepare(checkpoint);
    std::vector<TensorTarget> targets;
    for (const auto& [name, view] : model_->tensors(model_->parameters()))
      targets.push_back({name, view});
    checkpoint.read(targets);
    const models::FlushDenormals flush_denormals;
    return model_->score(*data_, samples_);
  }

  [[nodiscard]] Metrics metrics(const models::Score& score) const {
    const std::string prefix(test_ ? config::kTestPrefix : "");
    return {{prefix + "loss", score.loss}, {prefix + "accuracy", score.accuracy}};
  }

 private:
  void load(const models::DataFiles& files, std::string_view section) try {
    data_.emplace(files);
  } catch (const Error& error) {
    throw invalid("{}\nIf the files are elsewhere, add {}.inputs=PATH {}.labels=PATH", error.what(),
                  section, section);
  }

  void load_test(const config::Config& config) {
    if (config.test_files.inputs.empty()) {
      throw invalid("the run has no test split; add data.test.inputs=PATH data.test.labels=PATH");
    }
    load(config.test_files, "data.test");
    samples_.resize(static_cast<std::size_t>(data_->size()));
    std::iota(samples_.begin(), samples_.end(), 0U);
  }

  void load_validation(const config::Config& config, Settings& metadata) {
    if (config.validation == 0) {
      throw invalid(
          "the run has no validation split, since it was trained without data.validation; use "
          "--split test");
    }
    load(config.train_files, "data.train");
    // Other data would put samples that the model was trained on into the split.
    const auto check = [](const std::filesystem::path& file, const std::string& found,
                          const std::string& trained) {
      if (found == trained) return;
      throw make_error(ErrorCode::kMismatch,
                       "{} has {}, but the run was trained on {}; name the original files with "
                       "data.train.inputs=PATH data.train.labels=PATH",
                       file.string(), found, trained);
    };
    check(config.train_files.inputs, data_->inputs_fingerprint(),
          metadata[config::kInputsMetadata]);
    check(config.train_files.labels, data_->labels_fingerprint(),
          metadata[config::kLabelsMetadata]);
    samples_ = models::hold_out(data_->size(), config.validation, config.seed).validation;
  }

  bool test_;
  std::vector<std::string> overrides_;
  std::string source_;
  std::optional<models::Dataset> data_;
  std::vector<std::uint32_t> samples_;
  std::optional<models::Mlp> model_;
};

void score_and_print(Scorer& scorer, Checkpoint& checkpoint, bool json) {
  const models::Score score = scorer.score(checkpoint);
  checkpoint.report(scorer.metrics(score));
  const CheckpointInfo& info = checkpoint.info();
  if (json) {
    print_result(fmt::format(R"({{"id":"{}","step":{},"loss":{},"accuracy":{}}})"
                             "\n",
                             info.id, info.step,
                             std::isfinite(score.loss) ? fmt::to_string(score.loss) : "null",
                             score.accuracy));
  } else {
    print_result(fmt::format("{}  step {}  loss {:.4f}  accuracy {:.4f}\n", info.id, info.step,
                             score.loss, score.accuracy));
  }
}

// Retention waits for an evaluator once it has registered, so one that cannot work should fail
// first.
void try_latest(Scorer& scorer, const std::string& location, ReaderOptions options) try {
  options.name.clear();
  scorer.prepare(RunReader(location, options).open());
} catch (const Error& error) {
  // The follower waits for the rest, or reports it.
  if (exit_status(error.code()) == 2 || error.code() == ErrorCode::kInterrupted) throw;
}

int follow(Scorer& scorer, const std::string& location, const FollowOptions& options, bool json) {
  try_latest(scorer, location, options.reader);
  Follower follower(location, options);
  bool damaged = false;
  while (!options.reader.interrupted()) {
    try {
      std::optional<Checkpoint> checkpoint = follower.next();
      if (!checkpoint) return damaged ? exit_status(ErrorCode::kDamaged) : 0;
      score_and_print(scorer, *checkpoint, json);
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kRetired) {
        Logger().warn("skipping a checkpoint: {}", error.what());
        continue;
      }
      if (error.code() != ErrorCode::kDamaged) throw;
      Logger().error("{}", error.what());
      damaged = true;
    }
  }
  throw Error(ErrorCode::kInterrupted, "interrupted");
}

int eval(const Arguments& arguments) {
  const std::string split = to_lower(arguments.text("--split", "validation"));
  if (split != "validation" && split != "test")
    throw invalid("--split must be validation or test, not '{}'", split);
  const bool following = arguments.has("--follow");
  if (following && arguments.has("--step"))
    throw invalid("--follow scores every checkpoint; leave out --step");
  if (!following && arguments.has("--timeout"))
    throw invalid("--timeout applies only with --follow");
  if (arguments.has("--name") && arguments.text("--name").empty()) {
    throw invalid("--name is empty; give a name, or leave the option out");
  }
  config::check_data_overrides(arguments.all("data.key=value"));

  const StopSignals signals({SIGINT, SIGTERM});
  const std::string one_shot_name = split == "test" ? "" : "eval";
  const ReaderOptions reader{.name = arguments.text("--name", following ? split : one_shot_name),
                             .interrupted = [&] { return signals.received() != 0; }};
  Scorer scorer(split == "test", arguments.all("data.key=value"));
  const std::string location = arguments.text("RUN");
  const bool json = arguments.has("--json");
  try {
    if (following) {
      return follow(scorer, location,
                    {.reader = reader, .timeout = arguments.duration("--timeout")}, json);
    }
    RunReader run(location, reader);
    Checkpoint checkpoint = run.open(arguments.text("--step", "latest"));
    score_and_print(scorer, checkpoint, json);
    return 0;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInterrupted) throw;
    return 128 + signals.received();
  }
}

}  // namespace

Command eval_command() {
  return {
      .name = "eval",
      .summary = "Score checkpoints of the built-in model",
      .description =
          "Prints each checkpoint's id, step, loss and accuracy. The model and the data's paths "
          "come from\n"
          "the run. Validation scores are recorded in the run, where keep.best reads them. Test "
          "scores\n"
          "are recorded only with --follow or --name, as test_loss and test_accuracy.",
      .parameters =
          {run_parameter(),
           {Kind::kPositionals, "data.key=value", "Says where a data file is on this machine"},
           {Kind::kFlag, "--follow", "Score every checkpoint in order, until the run is complete"},
           {Kind::kOption, "--step", "latest (the default), best, a step or an id", "WHICH"},
           {Kind::kOption, "--split", "validation (the default) or test", "SPLIT"},
           {Kind::kOption, "--name",
            "Record scores under this name; with --follow, the split's by default", "NAME"},
           {Kind::kOption, "--timeout",
            "With --follow, give up after this long without a checkpoint", "TIME"},
           json_parameter()},
      .examples =
          {"stepwell eval runs/a --follow", "stepwell eval runs/a --step best --split test",
           "stepwell eval runs/a --split test data.test.inputs=x.npy data.test.labels=y.npy"},
      .run = eval};
}

}  // namespace stepwell::cli
