#include <stepwell/run.h>

#include "base/error.h"
#include "c_api/boundary.h"

// NOLINTBEGIN(readability-identifier-naming)
struct stepwell_group {
  stepwell::Group group;
};

struct stepwell_run {
  stepwell::Run run;
  std::optional<std::string> metadata{};  // the value that was last handed out
};
// NOLINTEND(readability-identifier-naming)

namespace stepwell::c_api {
namespace {

static_assert(STEPWELL_PER_RANK_KEEP_OWN == static_cast<int>(OnResize::kKeepOwn) + 1);

Run& run_of(stepwell_run* handle) { return required(handle, "the run")->run; }

template <typename Number>
void set_unless_zero(Number& option, Number given) {
  if (given != 0) option = given;
}

void set_time(Duration& option, double seconds, const char* what) {
  option = to_duration(seconds, what, option);
}

Keep to_keep(const stepwell_run_options& given) {
  Keep keep{.every = given.keep_every, .evaluators = to_names(given.keep_evaluators)};
  set_unless_zero(keep.last, given.keep_last);
  set_unless_zero(keep.unscored, given.keep_unscored);
  if (given.keep_unscored == -1) keep.unscored = 0;
  set_time(keep.grace, given.keep_grace, "keep_grace");
  if (given.keep_best || given.keep_best_evaluator || given.keep_best_is_min) {
    keep.best = {text_or_empty(given.keep_best),
                 given.keep_best_is_min != 0 ? Best::Mode::kMin : Best::Mode::kMax,
                 text_or_empty(given.keep_best_evaluator)};
  }
  return keep;
}

GradientOptions to_gradient_options(const stepwell_run_options& given) {
  GradientOptions options{
      .count = given.gradient_count,
      .reduce = given.fast_reduce != 0 ? Reduce::kFast : Reduce::kExact,
      .rebalance = given.no_rebalance == 0,
      .clear = given.no_clear == 0,
      .device = to_device(given.gradients_on_gpu, given.gpu),
      .transport = given.no_nccl != 0 ? GpuTransport::kMpi : GpuTransport::kNccl,
      .audit_steps = given.audit_steps};
  set_unless_zero(options.lanes, given.lanes);
  if (given.gradient_dtype != nullptr)
    options.dtype = to_dtype(given.gradient_dtype, "the gradient");
  return options;
}

RunOptions to_run_options(const stepwell_run_options& given) {
  RunOptions options{.location = required(given.location, "the location"),
                     .steps = given.steps,
                     .checkpoint = {.every_steps = given.every_steps,
                                    .shards = given.shards,
                                    .compare_all = given.compare_all != 0},
                     .keep = to_keep(given),
                     .gradients = to_gradient_options(given),
                     .identity = to_settings(given.identity),
                     .config = to_settings(given.config),
                     .versions = to_settings(given.versions),
                     .allow_change = given.allow_change != 0,
                     .takeover = given.takeover != 0,
                     .may_be_new_after_restart = given.may_be_new_after_restart != 0,
                     .from = text_or_empty(given.from),
                     .exit_when_stuck = given.no_exit_when_stuck == 0,
                     .log = to_log_sink(given.log, given.context),
                     .elastic = given.elastic != 0};
  options.checkpoint.memory = given.memory;
  set_unless_zero(options.checkpoint.copies, given.copies);
  if (given.copies == -1) options.checkpoint.copies = 0;
  set_unless_zero(options.checkpoint.max_failures, given.max_failures);
  set_time(options.checkpoint.every_time, given.every_time, "every_time");
  options.checkpoint.in_memory_steps = given.in_memory_steps;
  set_time(options.checkpoint.in_memory_time, given.in_memory_time, "in_memory_time");
  set_time(options.checkpoint.retry_after, given.retry_after, "retry_after");
  set_time(options.timeouts.rank, given.rank_timeout, "rank_timeout");
  set_time(options.timeouts.owner, given.owner_timeout, "owner_timeout");
  set_time(options.timeouts.start, given.start_timeout, "start_timeout");
  set_time(options.timeouts.save, given.save_timeout, "save_timeout");
  set_time(options.timeouts.writer, given.writer_timeout, "writer_timeout");
  set_time(options.timeouts.step, given.step_timeout, "step_timeout");
  set_time(options.max_time, given.max_time, "max_time");
  if (given.stop_signals != nullptr) {
    options.stop_signals.clear();
    for (const int* signal = given.stop_signals; *signal != 0; ++signal) {
      options.stop_signals.push_back(*signal);
    }
  }
  return options;
}

TrackOptions to_track_options(const stepwell_tensor& tensor) {
  TrackOptions options{.section = tensor.is_state != 0 ? Section::kState : Section::kModel,
                       .aliases = to_names(tensor.aliases),
                       .allow_nan = tensor.allow_nan != 0,
                       .guarded = tensor.guarded != 0,
                       .subset = tensor.subset != 0,
                       .may_differ = tensor.may_differ != 0};
  if (tensor.start != nullptr || tensor.global_shape != nullptr) {
    options.part = {to_shape(required(tensor.global_shape, "a part's global_shape"), tensor.dims),
                    to_shape(required(tensor.start, "a part's start"), tensor.dims)};
  }
  if (tensor.per_rank < 0 || tensor.per_rank > STEPWELL_PER_RANK_KEEP_OWN) {
    throw invalid("the tensor '{}' has per_rank {}; give 0 or one of STEPWELL_PER_RANK_*",
                  tensor.name, tensor.per_rank);
  }
  if (tensor.per_rank != 0) options.per_rank = static_cast<OnResize>(tensor.per_rank - 1);
  return options;
}

Group::Broadcast to_broadcast(stepwell_broadcast broadcast, void* context) {
  return [broadcast, context](std::string& message) {
    // Far more than a run ever sends, and far less than most stray bytes say.
    constexpr std::uint64_t kMaxMessageBytes = 1 << 30;
    std::uint64_t size = message.size();
    check_callback(broadcast(context, &size, sizeof size), "the broadcast");
    if (size > kMaxMessageBytes) {
      throw invalid(
          "the broadcast did not deliver rank 0's bytes; make runs in the same order on every "
          "rank, with no other broadcast under way");
    }
    message.resize(size);
    check_callback(broadcast(context, message.data(), message.size()), "the broadcast");
  };
}

}  // namespace
}  // namespace stepwell::c_api

using namespace stepwell;
using namespace stepwell::c_api;

stepwell_status stepwell_group_from_launcher(double timeout, stepwell_group** group) {
  return give_handle(group, [&] {
    return new stepwell_group{timeout == 0
                                  ? Group::from_launcher()
                                  : Group::from_launcher(to_duration(timeout, "the timeout"))};
  });
}

stepwell_status stepwell_group_alone(stepwell_group** group) {
  return give_handle(group, [] { return new stepwell_group{Group::alone()}; });
}

stepwell_status stepwell_group_from_broadcast(int rank, int size, int one_host,
                                              stepwell_broadcast broadcast, void* context,
                                              stepwell_group** group) {
  return give_handle(group, [&] {
    return new stepwell_group{Group::from_broadcast(
        rank, size, one_host != 0, to_broadcast(required(broadcast, "the broadcast"), context))};
  });
}

int stepwell_group_rank(const stepwell_group* group) {
  return group != nullptr ? group->group.rank() : -1;
}

int stepwell_group_size(const stepwell_group* group) {
  return group != nullptr ? group->group.size() : -1;
}

stepwell_status stepwell_group_gpu(const stepwell_group* group, int* gpu) {
  return catching([&] {
    *required(gpu, "the place for the GPU") = required(group, "the group")->group.gpu().index;
  });
}

void stepwell_group_destroy(stepwell_group* group) { delete group; }

stepwell_status stepwell_run_create(const stepwell_group* group,
                                    const stepwell_run_options* options, stepwell_run** run) {
  return give_handle(run, [&] {
    return new stepwell_run{Run(required(group, "the group")->group,
                                to_run_options(read_sized(options, "stepwell_run_options")))};
  });
}

void stepwell_run_destroy(stepwell_run* run) { delete run; }

stepwell_status stepwell_run_track(stepwell_run* run, const stepwell_tensor* tensor) {
  return catching([&] {
    const stepwell_tensor known = read_sized(tensor, "stepwell_tensor");
    TensorView view = to_view(known);
    run_of(run).track(known.name, std::move(view), to_track_options(known));
  });
}

stepwell_status stepwell_run_set_metadata(stepwell_run* run, const char* name, const char* value) {
  return catching(
      [&] { run_of(run).set_metadata(required(name, "the name"), required(value, "the value")); });
}

stepwell_status stepwell_run_metadata(stepwell_run* run, const char* name, const char** value) {
  return catching([&] {
    required(value, "the place for the value");
    std::optional<std::string> found = run_of(run).metadata(required(name, "the name"));
    run->metadata = std::move(found);
    *value = run->metadata ? run->metadata->c_str() : nullptr;
  });
}

stepwell_status stepwell_run_set_metric(stepwell_run* run, const char* name, double value) {
  return catching([&] { run_of(run).set_metric(required(name, "the name"), value); });
}

stepwell_status stepwell_run_set_side_file(stepwell_run* run, const char* name, const void* bytes,
                                           size_t size) {
  return catching([&] {
    const char* content = size > 0 ? static_cast<const char*>(required(bytes, "the bytes")) : "";
    run_of(run).set_side_file(required(name, "the name"), std::string(content, size));
  });
}

stepwell_status stepwell_run_before_save(stepwell_run* run, stepwell_callback callback,
                                         void* context) {
  return catching([&] {
    run_of(run).before_save([callback, context] {
      if (callback != nullptr) check_callback(callback(context), "the before_save callback");
    });
  });
}

stepwell_status stepwell_run_set_stream(stepwell_run* run, void* stream) {
  return catching([&] { run_of(run).set_stream(stream); });
}

stepwell_status stepwell_run_before_update(stepwell_run* run) {
  return catching([&] { run_of(run).before_update(); });
}

stepwell_status stepwell_run_start(stepwell_run* run) {
  return catching([&] { run_of(run).start(); });
}

int stepwell_run_keep_going(const stepwell_run* run) {
  return run != nullptr && run->run.keep_going() ? 1 : 0;
}

int64_t stepwell_run_step(const stepwell_run* run) { return run != nullptr ? run->run.step() : -1; }

int64_t stepwell_run_published_step(const stepwell_run* run) {
  return run != nullptr ? run->run.published_step().value_or(-1) : -1;
}

stepwell_status stepwell_run_next_lane(stepwell_run* run, stepwell_lane* lane) {
  return catching([&] {
    // First, so that a bad argument does not use up a lane.
    check_size(lane, kFirstSize<stepwell_lane>, "stepwell_lane");
    stepwell_lane known{};
    if (const std::optional<Lane> next = run_of(run).next_lane()) {
      known = {
          .gradient = next->data, .index = next->index, .accumulate = next->accumulate ? 1 : 0};
    }
    write_sized(known, lane, "stepwell_lane");
  });
}

stepwell_status stepwell_run_gradient_ready(stepwell_run* run, size_t from) {
  return catching([&] { run_of(run).gradient_ready(from); });
}

stepwell_status stepwell_run_reduce(stepwell_run* run, const float** sum) {
  return catching([&] {
    required(sum, "the place for the sum");
    *sum = run_of(run).reduce().data();
  });
}

stepwell_status stepwell_run_end_step(stepwell_run* run) {
  return catching([&] { run_of(run).end_step(); });
}

stepwell_status stepwell_run_log(stepwell_run* run, const stepwell_metric* values) {
  return catching([&] { run_of(run).log(to_metrics(values)); });
}

stepwell_status stepwell_run_save(stepwell_run* run, int64_t step) {
  return catching([&] { run_of(run).save(step); });
}

stepwell_status stepwell_run_wait(stepwell_run* run) {
  return catching([&] { run_of(run).wait(); });
}

stepwell_status stepwell_run_long_work(stepwell_run* run, const char* what, double limit,
                                       stepwell_callback work, void* context) {
  return catching([&] {
    required(work, "the work");
    run_of(run).long_work(required(what, "the name of the work"), to_duration(limit, "the limit"),
                          [&] { check_callback(work(context), what); });
  });
}

stepwell_status stepwell_run_request_stop(stepwell_run* run) {
  return catching([&] { run_of(run).request_stop(); });
}

stepwell_status stepwell_run_finish(stepwell_run* run, int* stopped) {
  return catching([&] {
    const Outcome outcome = run_of(run).finish();
    if (stopped != nullptr) *stopped = outcome == Outcome::kStopped ? 1 : 0;
  });
}

stepwell_status stepwell_run_fail(stepwell_run* run, stepwell_status status, const char* message) {
  return catching([&] {
    throw run_of(run).fail(
        {to_error_code(status), message != nullptr ? message : "the program gave up"});
  });
}
