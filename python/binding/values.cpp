#include "python/binding/values.h"

#include "python/binding/calls.h"
#include "tools/trials/rule.h"

namespace stepwell::python {
namespace {

// The fields of a Row, and of its How.
enum RowField : std::uint8_t { kName, kAddress, kDType, kShape, kGpu, kHow };
enum HowField : std::uint8_t {
  kInModel,
  kAllowNan,
  kOnResize,
  kAliases,
  kPart,
  kGuarded,
  kSubset,
  kMayDiffer
};

nb::handle field(nb::handle tuple, Py_ssize_t index) {
  PyObject* const item = PyTuple_GetItem(tuple.ptr(), index);
  if (item == nullptr) throw nb::python_error();
  return item;
}

template <typename T>
void take(const nb::dict& options, const char* key, T& value) {
  if (!options.contains(key)) return;
  if constexpr (std::is_same_v<T, Duration>) {
    value = duration_of(options[key]);
  } else if (!nb::try_cast(options[key], value)) {
    throw Error(ErrorCode::kInvalid,
                std::string(key) + " cannot be " + nb::repr(nb::object(options[key])).c_str());
  }
}

Keep keep_of(const nb::dict& options) {
  Keep keep;
  take(options, "keep.last", keep.last);
  take(options, "keep.every", keep.every);
  take(options, "keep.evaluators", keep.evaluators);
  take(options, "keep.unscored", keep.unscored);
  take(options, "keep.grace", keep.grace);
  if (options.contains("keep.best")) {
    Best& best = keep.best.emplace();
    take(options, "keep.best", best.metric);
    take(options, "keep.evaluator", best.evaluator);
    bool least = mode_by_name(best.metric) == Best::Mode::kMin;
    take(options, "keep.least", least);
    if (least) best.mode = Best::Mode::kMin;
  }
  return keep;
}

}  // namespace

std::string text_of(nb::handle bytes) {
  const auto held = nb::cast<nb::bytes>(bytes);
  return {held.c_str(), held.size()};
}

nb::bytes bytes_of(std::string_view text) { return nb::bytes(text.data(), text.size()); }

Duration duration_of(nb::handle nanoseconds) {
  return Duration(nb::cast<std::int64_t>(nanoseconds));
}

DType dtype_of(nb::handle name) { return parse_dtype(nb::cast<std::string_view>(name)).value(); }

Device device_of(int gpu) { return gpu < 0 ? Device{} : Device{Device::Kind::kCuda, gpu}; }

void* pointer_to(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

RunOptions run_options_of(const nb::dict& options) {
  RunOptions run{.location = text_of(options["location"]),
                 .keep = keep_of(options),
                 .from = text_of(options["start_from"]),
                 .interrupted = Call::interrupted};
  take(options, "steps", run.steps);
  take(options, "every_steps", run.checkpoint.every_steps);
  take(options, "every_time", run.checkpoint.every_time);
  take(options, "in_memory_steps", run.checkpoint.in_memory_steps);
  take(options, "in_memory_time", run.checkpoint.in_memory_time);
  take(options, "shards", run.checkpoint.shards);
  take(options, "memory", run.checkpoint.memory);
  take(options, "copies", run.checkpoint.copies);
  take(options, "max_failures", run.checkpoint.max_failures);
  take(options, "retry_after", run.checkpoint.retry_after);
  take(options, "compare_all", run.checkpoint.compare_all);
  take(options, "timeouts.rank", run.timeouts.rank);
  take(options, "timeouts.owner", run.timeouts.owner);
  take(options, "timeouts.start", run.timeouts.start);
  take(options, "timeouts.save", run.timeouts.save);
  take(options, "timeouts.writer", run.timeouts.writer);
  take(options, "timeouts.step", run.timeouts.step);
  take(options, "identity", run.identity);
  take(options, "config", run.config);
  take(options, "versions", run.versions);
  take(options, "allow_change", run.allow_change);
  take(options, "takeover", run.takeover);
  take(options, "may_be_new_after_restart", run.may_be_new_after_restart);
  take(options, "stop_signals", run.stop_signals);
  take(options, "elastic", run.elastic);
  take(options, "max_time", run.max_time);

  int gpu = -1;
  take(options, "gradient_gpu", gpu);
  take(options, "gradient_count", run.gradients.count);
  take(options, "audit_steps", run.gradients.audit_steps);
  take(options, "lanes", run.gradients.lanes);
  take(options, "rebalance", run.gradients.rebalance);
  run.gradients.device = device_of(gpu);
  run.gradients.clear = false;
  run.gradients.in_place = gpu < 0;
  return run;
}

TensorView view_of(nb::handle row) {
  return {pointer_to(nb::cast<std::uintptr_t>(field(row, kAddress))), dtype_of(field(row, kDType)),
          nb::cast<Shape>(field(row, kShape)), device_of(nb::cast<int>(field(row, kGpu)))};
}

TrackOptions track_options_of(nb::handle row) {
  const nb::handle how = field(row, kHow);
  TrackOptions options{
      .section = nb::cast<bool>(field(how, kInModel)) ? Section::kModel : Section::kState,
      .aliases = nb::cast<std::vector<std::string>>(field(how, kAliases)),
      .allow_nan = nb::cast<bool>(field(how, kAllowNan)),
      .guarded = nb::cast<bool>(field(how, kGuarded)),
      .subset = nb::cast<bool>(field(how, kSubset)),
      .may_differ = nb::cast<bool>(field(how, kMayDiffer))};
  if (const nb::handle rule = field(how, kOnResize); !rule.is_none()) {
    options.per_rank = static_cast<OnResize>(nb::cast<int>(rule));
  }
  if (const nb::handle part = field(how, kPart); !part.is_none()) {
    options.part = {nb::cast<Shape>(field(part, 0)), nb::cast<Shape>(field(part, 1)),
                    nb::cast<bool>(field(part, 2))};
  }
  return options;
}

std::vector<TensorTarget> targets_of(const nb::list& rows, int rank) {
  std::vector<TensorTarget> targets;
  targets.reserve(rows.size());
  for (const nb::handle row : rows) {
    const TrackOptions options = track_options_of(row);
    targets.push_back({nb::cast<std::string>(field(row, kName)), view_of(row),
                       options.part ? options.part->start : Shape{},
                       options.per_rank ? std::optional(rank) : std::nullopt});
  }
  return targets;
}

nb::list to_python(const std::vector<TensorInfo>& tensors) {
  nb::list all;
  for (const TensorInfo& tensor : tensors) {
    all.append(nb::make_tuple(tensor.name, dtype_name(tensor.dtype),
                              nb::tuple(nb::cast(tensor.shape)), tensor.section == Section::kModel,
                              nb::tuple(nb::cast(tensor.aliases)), tensor.rank));
  }
  return all;
}

nb::dict to_python(const CheckpointInfo& info) {
  nb::dict fields;
  fields["id"] = info.id;
  fields["step"] = info.step;
  fields["path"] = bytes_of(info.path);
  fields["bytes"] = info.bytes;
  fields["ranks"] = info.ranks;
  fields["writer"] = info.writer;
  fields["metrics"] = info.metrics;
  return fields;
}

}  // namespace stepwell::python
