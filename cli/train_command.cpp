#include <fmt/format.h>
#include <stepwell/run.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "models/trainer.h"
#include "tools/config/config.h"

namespace stepwell::cli {
namespace {

using Clock = Progress::Clock;

// Call it in a catch block.
Error caught_error() try { throw; } catch (const std::bad_alloc&) {
  return {ErrorCode::kFailed, "out of memory; make model.hidden or train.batch smaller"};
} catch (...) {
  return current_error();
}

std::vector<int> default_stop_signals() { return {SIGUSR1, SIGTERM, SIGINT}; }

std::vector<int> stop_signals(const config::Config& config) {
  std::vector<int> signals = default_stop_signals();
  const auto add = [&](std::string_view setting, std::string_view name) {
    try {
      if (!name.empty()) signals.push_back(parse_signal(name));
    } catch (const Error& error) {
      throw make_error(error.code(), "{}: {}", setting, error.what());
    }
  };
  add("train.stop_signal", config.stop_signal);
  if (const char* name = std::getenv("STEPWELL_STOP_SIGNAL")) add("STEPWELL_STOP_SIGNAL", name);
  return signals;
}

Shape layer_widths(const config::Config& config, const models::Dataset& data) {
  if (data.classes() < 2) {
    throw invalid("every label in {} is 0; a classifier needs two classes",
                  config.train_files.labels.string());
  }
  Shape widths = config.hidden;
  widths.insert(widths.begin(), data.width());
  widths.push_back(data.classes());
  return widths;
}

// Everything that can be refused before the run is touched.
struct Workload {
  Workload(config::Config loaded, const Group& group)
      : config(std::move(loaded)),
        device(config.on_gpu ? group.gpu() : Device{}),
        data(config.train_files),
        batches(models::hold_out(data.size(), config.validation, config.seed).train, config.batch,
                config.run.gradients.lanes, config.seed),
        model(layer_widths(config, data), config.seed, config.threads) {
    const auto optimizer = config::optimizer_options(config, batches.steps_per_epoch());
    trainer = device.is_gpu() ? models::make_gpu_trainer(device, data, batches, model, optimizer)
                              : std::make_unique<models::Trainer>(data, batches, model, optimizer);
  }

  config::Config config;
  Device device;
  models::Dataset data;
  models::Batches batches;
  models::Mlp model;
  std::unique_ptr<models::StepTrainer> trainer;

  // The summed loss and the samples of the epoch so far. It is saved, so that `train_loss` does not
  // depend on where a job was interrupted.
  std::array<double, 2> epoch_loss{};
};

RunOptions options_for(const Workload& work, const Arguments& arguments) {
  RunOptions options = config::run_options(work.config, work.batches.steps_per_epoch());
  options.gradients.count = work.trainer->gradient_count();
  options.gradients.device = work.device;
  options.gradients.clear = false;
  options.identity["data.train.inputs"] = work.data.inputs_fingerprint();
  options.identity["data.train.labels"] = work.data.labels_fingerprint();
  options.versions.merge(work.trainer->versions());
  options.stop_signals = stop_signals(work.config);
  options.from = arguments.text("--from");
  options.takeover = arguments.has("--takeover");
  options.allow_change = arguments.has("--allow-change");
  if (arguments.has("--from") && options.from.empty()) {
    throw invalid("--from is empty; name a checkpoint or a run");
  }
  return options;
}

// Joins the other ranks only to end the job, which then reports the error once, with its rank.
Error fail_together(const Group& group, const Error& error, const LogSink& log) {
  if (group.size() == 1) return error;
  try {
    return Run(group, {.location = "unused", .log = log}).fail(error);
  } catch (const Error& other) {
    return {error.code(), fmt::format("rank {}: {}", group.rank(), error.what()), other.logged()};
  }
}

Run connect(const Group& group, const RunOptions& options) try {
  return {group, options};
} catch (const Error& error) {
  // Bad options, such as the location, are refused before the ranks connect.
  if (error.code() != ErrorCode::kInvalid) throw;
  throw fail_together(group, error, options.log);
}

void start(Run& run, Workload& work, const RunOptions& options) {
  for (const auto& [name, view] : work.trainer->parameters())
    run.track(name, view, {.guarded = true});
  for (const auto& [name, view] : work.trainer->state()) {
    const std::optional<std::size_t> from = work.trainer->sliced_from(view);
    run.track(name, view, {.section = Section::kState, .sliced_from = from, .guarded = true});
  }
  run.track("epoch_loss", {work.epoch_loss.data(), DType::kF64, {2}}, {.section = Section::kState});
  run.start();
  // Only now, or the checkpoint's older values would replace these.
  run.set_metadata(config::kConfigMetadata, config::saved_config(work.config));
  run.set_metadata(config::kInputsMetadata, options.identity.at("data.train.inputs"));
  run.set_metadata(config::kLabelsMetadata, options.identity.at("data.train.labels"));
}

// Each checkpoint is then published with its scores, so keep.best needs no evaluator.
void validate_before_saves(Run& run, const Group& group, Workload& work,
                           const RunOptions& options) {
  auto samples =
      models::hold_out(work.data.size(), work.config.validation, work.config.seed).validation;
  run.before_save([&, samples = std::move(samples)] {
    if (group.rank() != 0) return;
    run.long_work("validation (timeouts.save)", options.timeouts.save, [&] {
      work.trainer->refresh_model();
      const models::Score score = work.model.score(work.data, samples);
      run.set_metric("loss", score.loss);
      run.set_metric("accuracy", score.accuracy);
      // The curve named "loss" is the training batches'.
      run.log({{"val_loss", score.loss}});
    });
  });
}

// As the command of a sweep, it trains into the trial's folder and not into the root.
std::vector<std::string> overrides_of(const Arguments& arguments) {
  std::vector<std::string> overrides = arguments.all("key=value");
  const char* trial =
      std::getenv("STEPWELL_PARAMS") != nullptr ? std::getenv("STEPWELL_RUN") : nullptr;
  if (trial != nullptr) overrides.insert(overrides.begin(), fmt::format("run={}", trial));
  return overrides;
}

struct Result {
  Outcome outcome = Outcome::kCompleted;
  std::int64_t steps = 0;  // of this job
  double samples_per_second = 0;
};

// Logs about a thousand points of a short run, and every hundredth step of a long one.
class CurveLog {
 public:
  explicit CurveLog(std::int64_t steps) : every_(std::clamp<std::int64_t>(steps / 1000, 1, 100)) {}

  // Before `end_step`, so that the point is stored with that step's checkpoint.
  void add(Run& run, double loss, std::int64_t samples) {
    samples_ += samples;
    const std::int64_t step = run.step() + 1;
    if (step % every_ != 0) return;
    Metrics values{{"loss", loss}};
    const Clock::time_point now = Clock::now();
    if (const std::chrono::duration<double> spent = now - since_; spent.count() >= 0.25) {
      values["samples_per_second"] =
          static_cast<double>(std::exchange(samples_, 0)) / spent.count();
      since_ = now;
    }
    run.log(std::move(values), step);
  }

 private:
  std::int64_t every_;
  std::int64_t samples_ = 0;
  Clock::time_point since_ = Clock::now();
};

Result run_steps(Run& run, const Group& group, Workload& work, std::int64_t steps,
                 Progress& progress) {
  const std::int64_t first = run.step();
  const Clock::time_point began = Clock::now();
  const models::StepTrainer::Ready ready = [&](std::size_t from) { run.gradient_ready(from); };
  std::int64_t samples = 0;
  std::optional<std::int64_t> samples_unshown;  // from before this rank was rank 0
  CurveLog curves(steps);
  while (run.keep_going()) {
    const std::int64_t step = run.step();
    if (group.rank() == 0 && !samples_unshown) {
      samples_unshown = samples;
      progress.start(step);
    }
    while (const std::optional<Lane> lane = run.next_lane())
      work.trainer->compute(step, *lane, ready);
    const double batch_loss = work.trainer->reduce_and_update(run);

    const std::int64_t batch = work.batches.batch_size(step);
    if (step % work.batches.steps_per_epoch() == 0) work.epoch_loss = {};
    work.epoch_loss[0] += batch_loss * static_cast<double>(batch);
    work.epoch_loss[1] += static_cast<double>(batch);
    const double loss = work.epoch_loss[0] / work.epoch_loss[1];
    run.set_metric("train_loss", loss);
    curves.add(run, batch_loss, batch);
    run.end_step();
    samples += batch;
    if (!progress.due()) continue;
    progress.show({run.step(), steps, samples - *samples_unshown, loss, run.published_step()});
  }
  const std::chrono::duration<double> spent = Clock::now() - began;
  return {run.finish(), run.step() - first,
          samples > 0 ? static_cast<double>(samples) / spent.count() : 0};
}

std::string result_line(const Run& run, const Result& result, bool json) {
  const char* outcome = result.outcome == Outcome::kStopped ? "stopped" : "completed";
  const std::optional<std::int64_t> saved = run.published_step();
  if (json) {
    return fmt::format(
        R"({{"outcome":"{}","step":{},"steps_trained":{},"samples_per_second":{:.1f},"checkpoint_step":{}}})"
        "\n",
        outcome, run.step(), result.steps, result.samples_per_second,
        saved ? std::to_string(*saved) : "null");
  }
  return fmt::format(
      "{} at step {}: trained {} steps at {:.0f} samples/s; {}\n", outcome, run.step(),
      result.steps, result.samples_per_second,
      saved ? fmt::format("the last checkpoint is at step {}", *saved) : "there is no checkpoint");
}

int train(const Arguments& arguments) {
  const StopSignals early_signals(default_stop_signals());
  // Before any thread starts, so that all of them inherit it.
  const models::FlushDenormals flush_denormals;
  Progress progress;
  const LogSink log = [&](LogLevel level, std::string_view text) { progress.log(level, text); };
  const Group group = Group::from_launcher();
  const auto leader = [&] { return group.rank() == 0; };  // in an elastic job, it changes

  std::optional<StopSignals> signals;
  std::optional<Workload> work;
  RunOptions options;
  try {
    config::Config config = config::load_config(arguments.text("CONFIG"), overrides_of(arguments));
    if (arguments.has("--validate") && config.validation == 0) {
      throw invalid("--validate needs a split; add data.validation=0.1");
    }
    signals.emplace(stop_signals(config));
    work.emplace(std::move(config), group);
    // Training never reads the test split, but its faults should show now and not weeks later.
    if (leader() && !work->config.test_files.inputs.empty()) {
      models::Dataset(work->config.test_files).check_fits(work->data.width(), work->data.classes());
    }
    options = options_for(*work, arguments);
  } catch (const std::exception&) {
    throw fail_together(group, caught_error(), log);
  }
  options.log = log;

  Run run = connect(group, options);
  Result result;
  try {
    start(run, *work, options);
    if (arguments.has("--validate")) validate_before_saves(run, group, *work, options);
    if (leader()) {
      for (const std::string& warning : work->config.warnings) log(LogLevel::kWarning, warning);
      log(LogLevel::kInfo, fmt::format("training {} parameters to step {}; an epoch is {} steps",
                                       work->model.parameters().size(), options.steps,
                                       work->batches.steps_per_epoch()));
    }
    result = run_steps(run, group, *work, options.steps, progress);
  } catch (const std::exception&) {
    progress.stop();
    throw run.fail(caught_error());
  }
  progress.stop();
  if (leader()) print_result(result_line(run, result, arguments.has("--json")));
  return result.outcome == Outcome::kStopped ? kExitStopped : 0;
}

}  // namespace

Command train_command() {
  return {
      .name = "train",
      .summary = "Train or resume the built-in model",
      .description =
          "Resumes from the run's newest good checkpoint if it has one, at any number of ranks. "
          "Start it\n"
          "alone, or under `stepwell launch`, mpirun or srun. USR1, TERM or Ctrl-C makes it save "
          "and exit\n"
          "with 75.",
      .parameters =
          {{Kind::kPositional, "CONFIG", "A YAML file, such as configs/fashion-mlp.yaml"},
           {Kind::kPositionals, "key=value", "Overrides a key of the config with a YAML value"},
           {Kind::kOption, "--from",
            "Roll back to latest, best, a step or an id; or start from another run", "CHECKPOINT"},
           {Kind::kFlag, "--validate",
            "Score each checkpoint on the validation split as it is saved"},
           {Kind::kFlag, "--takeover", "Displace a live job that owns the run"},
           {Kind::kFlag, "--allow-change", "Go on with other data, optimizer settings or seed"},
           json_parameter()},
      .examples = {"stepwell train configs/fashion-mlp.yaml",
                   "mpirun -n 4 stepwell train config.yaml run=runs/b optimizer.lr=3e-4 "
                   "'model.hidden=[64]'",
                   "stepwell train config.yaml --from best"},
      .run = train};
}

}  // namespace stepwell::cli
