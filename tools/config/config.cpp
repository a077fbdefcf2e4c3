#include "tools/config/config.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/error.h"
#include "tools/trials/rule.h"

namespace stepwell::config {
namespace {

using namespace std::chrono_literals;

// clang-format off
constexpr auto kKeys = std::to_array<std::string_view>({
    "run", "seed", "device", "transport", "sweep",
    "data.train.inputs", "data.train.labels", "data.test.inputs", "data.test.labels",
    "data.validation",
    "model.kind", "model.hidden",
    "optimizer.kind", "optimizer.lr", "optimizer.weight_decay", "optimizer.clip_norm",
    "optimizer.betas", "optimizer.eps", "optimizer.momentum", "optimizer.nesterov",
    "optimizer.schedule", "optimizer.warmup", "optimizer.min_lr", "optimizer.decay_until",
    "train.epochs", "train.steps", "train.batch", "train.lanes", "train.reduce", "train.rebalance",
    "train.threads", "train.elastic", "train.audit",
    "train.max_time", "train.stop_signal",
    "checkpoint.every", "checkpoint.shards", "checkpoint.max_failures", "checkpoint.retry_after",
    "checkpoint.compare", "checkpoint.memory", "checkpoint.copies", "checkpoint.in_memory",
    "keep.last", "keep.every", "keep.best.metric", "keep.best.mode", "keep.best.evaluator",
    "keep.evaluators", "keep.unscored", "keep.grace",
    "timeouts.rank", "timeouts.owner", "timeouts.start", "timeouts.save", "timeouts.writer",
    "timeouts.step"});
// clang-format on

constexpr std::int64_t kBillion = 1'000'000'000;
constexpr Range kPositive{[](double x) { return x >= 1e-37 && x <= 1e37; },
                          "a number above 0, such as 0.001 or 1e-3"};
constexpr Range kNotNegative{[](double x) { return x >= 0 && x <= 1e37; },
                             "0 or a number above it, such as 0.01"};
constexpr Range kFraction{[](double x) { return x >= 0 && x < 1; },
                          "a number from 0 to below 1, such as 0.1"};

bool is_data_path(std::string_view key) {
  return key.starts_with("data.train") || key.starts_with("data.test");
}

bool is_identity(std::string_view key) {
  return key.starts_with("model.") || key.starts_with("optimizer.") || key == "seed" ||
         key == "train.batch" || key == "train.lanes" || key == "data.validation";
}

// A key that `chooser` makes pointless is a mistake, unless the file set it for its own choice and
// the command line then chose otherwise.
void refuse_unused(const Fields& fields, const std::string& chooser, std::string_view needed,
                   std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (fields.has(key) && (fields.overridden(key) || !fields.overridden(chooser))) {
      throw fields.error(key, fmt::format("applies only with `{}: {}`; set that, or remove the key",
                                          chooser, needed));
    }
  }
}

void read_files(Fields& fields, const std::string& section, bool required,
                models::DataFiles& files) {
  const std::string inputs = section + ".inputs";
  const std::string labels = section + ".labels";
  for (const std::string& key : {inputs, labels}) {
    if (!fields.has(key) && (required || fields.has(inputs) || fields.has(labels))) {
      throw fields.error(key, "is missing; name an IDX or NPY file");
    }
  }
  fields.path(inputs, files.inputs);
  fields.path(labels, files.labels);
}

void read_device(Fields& fields, Config& config) {
  config.on_gpu = fields.choice("device", {"cpu", "cuda"}) == "cuda";
  if (config.on_gpu && fields.choice("transport", {"nccl", "mpi"}) == "mpi") {
    config.run.gradients.transport = GpuTransport::kMpi;
  }
  if (!config.on_gpu && !fields.is("transport", "mpi")) {
    refuse_unused(fields, "device", "cuda", {"transport"});
  }
}

void read_model_and_data(Fields& fields, Config& config) {
  fields.integer("seed", config.seed, 0, std::numeric_limits<std::int64_t>::max());
  read_files(fields, "data.train", true, config.train_files);
  read_files(fields, "data.test", false, config.test_files);
  fields.number("data.validation", config.validation, kFraction);
  fields.choice("model.kind", {"mlp"});
  fields.integers("model.hidden", config.hidden, 1, 1'000'000);
}

void read_optimizer(Fields& fields, Config& config) {
  models::OptimizerOptions& optimizer = config.optimizer;
  if (fields.choice("optimizer.kind", {"adamw", "sgd"}) == "adamw") {
    optimizer.weight_decay = 0.01;
    fields.numbers("optimizer.betas", {&optimizer.beta1, &optimizer.beta2}, kFraction);
    fields.number("optimizer.eps", optimizer.eps, kPositive);
    refuse_unused(fields, "optimizer.kind", "sgd", {"optimizer.momentum", "optimizer.nesterov"});
  } else {
    optimizer.kind = models::OptimizerOptions::Kind::kSgd;
    fields.number("optimizer.momentum", optimizer.momentum, kFraction);
    fields.flag("optimizer.nesterov", optimizer.nesterov);
    refuse_unused(fields, "optimizer.kind", "adamw", {"optimizer.betas", "optimizer.eps"});
  }
  fields.number("optimizer.lr", optimizer.lr, kPositive);
  fields.number("optimizer.weight_decay", optimizer.weight_decay, kNotNegative);
  fields.number("optimizer.clip_norm", optimizer.clip_norm, kNotNegative);

  fields.length("optimizer.warmup", config.warmup);
  config.cosine = fields.choice("optimizer.schedule", {"constant", "cosine"}) == "cosine";
  if (!config.cosine) {
    refuse_unused(fields, "optimizer.schedule", "cosine",
                  {"optimizer.min_lr", "optimizer.decay_until"});
    return;
  }
  fields.number("optimizer.min_lr", optimizer.min_lr, kNotNegative);
  if (optimizer.min_lr > optimizer.lr)
    throw fields.error("optimizer.min_lr", "must not be above optimizer.lr");
  if (fields.has("optimizer.decay_until"))
    fields.length("optimizer.decay_until", config.decay_until);
}

void read_train(Fields& fields, Config& config) {
  std::int64_t epochs = 0;
  fields.integer("train.epochs", epochs, 1, kBillion);
  fields.integer("train.steps", config.length.steps, 1, kMaxSteps);
  if (config.length.steps == 0) {
    if (epochs == 0)
      throw fields.error("train.epochs", "or train.steps must say how long to train");
    config.length.epochs = static_cast<double>(epochs);
  } else if (fields.overridden("train.epochs") && !fields.overridden("train.steps")) {
    config.warnings.emplace_back(
        "train.epochs has no effect while the config sets train.steps; add train.steps=null");
  }
  fields.integer("train.batch", config.batch, 1, kBillion);
  fields.integer("train.threads", config.threads, 1, 1024);
  GradientOptions& gradients = config.run.gradients;
  fields.integer("train.lanes", gradients.lanes, 1, 65'536);
  gradients.reduce =
      fields.choice("train.reduce", {"exact", "fast"}) == "fast" ? Reduce::kFast : Reduce::kExact;
  fields.flag("train.rebalance", gradients.rebalance);
  fields.length("train.audit", config.audit_every);
  fields.flag("train.elastic", config.run.elastic);
  fields.duration("train.max_time", config.run.max_time, 0s);
  fields.text("train.stop_signal", config.stop_signal);
}

void read_checkpoint(Fields& fields, Config& config) {
  CheckpointOptions& checkpoint = config.run.checkpoint;
  fields.length("checkpoint.every", config.save_every, true);
  if (config.save_every.in_steps(1) == 0 && config.save_every.time == 0s) {
    throw fields.error("checkpoint.every", "must be above 0, such as 500 steps, 1 epoch or 10 min");
  }
  if (fields.has("checkpoint.in_memory"))
    fields.length("checkpoint.in_memory", config.in_memory, true);
  if (!fields.is("checkpoint.shards", "all"))
    fields.integer("checkpoint.shards", checkpoint.shards, 1, kBillion);
  fields.integer("checkpoint.max_failures", checkpoint.max_failures, 1, kBillion);
  fields.duration("checkpoint.retry_after", checkpoint.retry_after, 0s);
  fields.bytes("checkpoint.memory", checkpoint.memory);
  fields.integer("checkpoint.copies", checkpoint.copies, 0, 100);
  checkpoint.compare_all = fields.choice("checkpoint.compare", {"sample", "all"}) == "all";
}

void read_keep(Fields& fields, Config& config) {
  Keep& keep = config.run.keep;
  if (!fields.is("keep.last", "all")) fields.integer("keep.last", keep.last, 1, kBillion);
  fields.length("keep.every", config.keep_every);
  fields.texts("keep.evaluators", keep.evaluators);
  fields.integer("keep.unscored", keep.unscored, 0, kBillion);
  fields.duration("keep.grace", keep.grace, 0s);
  if (!fields.has("keep.best.metric")) {
    if (!fields.has("keep.best.mode") && !fields.has("keep.best.evaluator")) return;
    throw fields.error("keep.best.metric", "is missing; name a score such as accuracy");
  }
  Best& best = keep.best.emplace();
  fields.text("keep.best.metric", best.metric);
  if (best.metric.starts_with(kTestPrefix)) {
    throw fields.error("keep.best.metric",
                       "must not be a score on the test split, which choosing by "
                       "it would spoil; set data.validation and use accuracy or loss");
  }
  const std::string_view mode = mode_by_name(best.metric) == Best::Mode::kMin
                                    ? fields.choice("keep.best.mode", {"min", "max"})
                                    : fields.choice("keep.best.mode", {"max", "min"});
  best.mode = mode == "min" ? Best::Mode::kMin : Best::Mode::kMax;
  fields.text("keep.best.evaluator", best.evaluator);
}

Config read_config(Fields& fields, const std::vector<std::string>& overrides) {
  for (const std::string& word : overrides) fields.add_override(word);
  Config config;
  config.run.location = fields.location("run");
  read_device(fields, config);
  read_model_and_data(fields, config);
  read_optimizer(fields, config);
  read_train(fields, config);
  read_checkpoint(fields, config);
  read_keep(fields, config);
  Timeouts& timeouts = config.run.timeouts;
  fields.duration("timeouts.rank", timeouts.rank, 100ms);
  fields.duration("timeouts.owner", timeouts.owner, 100ms);
  fields.duration("timeouts.start", timeouts.start, 100ms);
  fields.duration("timeouts.save", timeouts.save, 100ms);
  fields.duration("timeouts.writer", timeouts.writer, 100ms);
  if (fields.has("timeouts.step")) fields.duration("timeouts.step", timeouts.step, 0s);
  config.resolved = fields.resolved();
  return config;
}

}  // namespace

Config load_config(const std::filesystem::path& file, const std::vector<std::string>& overrides) {
  return parse_config(file == kNoConfigFile ? "{}" : read_config_file(file), file, overrides);
}

Config parse_config(std::string_view text, const std::filesystem::path& file,
                    const std::vector<std::string>& overrides) {
  Fields fields(kKeys);
  fields.add_document(text, file.string(), file.parent_path());
  Config config = read_config(fields, overrides);
  if (config.run.location.empty()) {
    throw fields.error("run", "is missing; say where checkpoints go, as in `run: runs/a`");
  }
  return config;
}

Config parse_saved_config(std::string_view yaml, const std::vector<std::string>& overrides) {
  Fields fields(kKeys);
  // A newer stepwell may have written keys that this one does not know.
  fields.add_document(yaml, "the run's config", {}, Fields::Unknown::kIgnore);
  return read_config(fields, overrides);
}

void check_data_overrides(const std::vector<std::string>& overrides) {
  Fields fields(kKeys);
  for (const std::string& word : overrides) {
    fields.add_override(word);
    if (!is_data_path(word)) {
      throw invalid(
          "the argument '{}': only the files under data.train and data.test can be "
          "given here; the rest comes from the run",
          word);
    }
  }
}

std::string saved_config(const Config& config) {
  std::string yaml;
  for (const auto& [key, value] : config.resolved) yaml += fmt::format("{}: {}\n", key, value);
  return yaml;
}

RunOptions run_options(const Config& config, std::int64_t steps_per_epoch) {
  RunOptions options = config.run;
  options.steps = config.length.in_steps(steps_per_epoch);
  options.checkpoint.every_steps = config.save_every.in_steps(steps_per_epoch);
  options.checkpoint.every_time = config.save_every.time;
  options.gradients.audit_steps = config.audit_every.in_steps(steps_per_epoch);
  options.checkpoint.in_memory_steps = config.in_memory.in_steps(steps_per_epoch);
  options.checkpoint.in_memory_time = config.in_memory.time;
  options.keep.every = config.keep_every.in_steps(steps_per_epoch);
  for (const auto& [key, value] : config.resolved) {
    // Nodes may keep the same data in different places.
    if (!is_data_path(key)) (is_identity(key) ? options.identity : options.config)[key] = value;
  }
  return options;
}

models::OptimizerOptions optimizer_options(const Config& config, std::int64_t steps_per_epoch) {
  models::OptimizerOptions options = config.optimizer;
  options.warmup_steps = config.warmup.in_steps(steps_per_epoch);
  if (config.cosine) {
    const std::int64_t until = config.decay_until.in_steps(steps_per_epoch);
    if (until > 0 && until <= options.warmup_steps) {
      throw invalid(
          "optimizer.decay_until ({} steps) must be longer than optimizer.warmup ({} steps)", until,
          options.warmup_steps);
    }
    options.decay_end = until > 0 ? until : config.length.in_steps(steps_per_epoch);
  }
  return options;
}

}  // namespace stepwell::config
