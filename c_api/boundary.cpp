#include "c_api/boundary.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "base/error.h"
#include "base/lines.h"

namespace stepwell::c_api {
namespace {

constexpr std::size_t kMaxStructBytes = 4096;
constexpr std::size_t kMaxDims = 32;
constexpr double kMaxSeconds = 3650.0 * 24 * 3600;

static_assert(STEPWELL_INTERRUPTED == static_cast<int>(ErrorCode::kInterrupted) + 1);
static_assert(STEPWELL_LOG_ERROR == static_cast<int>(LogLevel::kError));
static_assert(STEPWELL_EXIT_STOPPED == kExitStopped);

struct LastFailure {
  std::string text;
  const char* message = "";
  bool logged = false;
};

thread_local LastFailure last_failure;

std::size_t size_of(const void* sized) { return *static_cast<const std::size_t*>(sized); }

}  // namespace

stepwell_status remember_current_error() noexcept {
  try {
    const Error error = current_error();
    last_failure.text = as_message(error.what());
    last_failure.message = last_failure.text.c_str();
    last_failure.logged = error.logged();
    return static_cast<stepwell_status>(static_cast<int>(error.code()) + 1);
  } catch (...) {
    last_failure.message = "out of memory";
    last_failure.logged = false;
    return STEPWELL_FAILED;
  }
}

ErrorCode to_error_code(stepwell_status status) noexcept {
  const int number = status;
  const bool known = number >= STEPWELL_FAILED && number <= STEPWELL_INTERRUPTED;
  return known ? static_cast<ErrorCode>(number - 1) : ErrorCode::kFailed;
}

void refuse_null(const char* what) { throw invalid("{} must not be NULL", what); }

void check_size(const void* given, std::size_t first_size, const char* type) {
  const std::size_t size = size_of(required(given, type));
  if (size >= first_size && size <= kMaxStructBytes) return;
  throw invalid("{0}.size is {1}; set it to sizeof({0})", type, size);
}

void copy_in(const void* given, void* known, std::size_t known_size, const char* type) {
  const std::span bytes(static_cast<const char*>(given), size_of(given));
  const std::size_t shared = std::min(known_size, bytes.size());
  if (std::ranges::any_of(bytes.subspan(shared), [](char byte) { return byte != 0; })) {
    throw make_error(ErrorCode::kUnsupported,
                     "{} sets a field that stepwell {} does not have; run the program with the "
                     "stepwell that it was compiled for",
                     type, version());
  }
  std::memcpy(known, given, shared);
}

void copy_out(const void* known, std::size_t known_size, void* given) {
  const std::size_t size = size_of(given);
  std::memset(given, 0, size);
  std::memcpy(given, known, std::min(known_size, size));
  std::memcpy(given, &size, sizeof size);
}

Duration to_duration(double seconds, const char* what, Duration for_zero) {
  if (seconds == 0) return for_zero;
  if (seconds > 0 && seconds <= kMaxSeconds) {
    return std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
  }
  throw invalid("{} is {}; give seconds, from 0 up to 10 years", what, seconds);
}

std::vector<std::string> to_names(const char* const* names) {
  std::vector<std::string> all;
  for (; names != nullptr && *names != nullptr; ++names) all.emplace_back(*names);
  return all;
}

Settings to_settings(const stepwell_setting* settings) {
  Settings all;
  for (; settings != nullptr && settings->name != nullptr; ++settings) {
    all[settings->name] = required(settings->value, "a setting's value");
  }
  return all;
}

Metrics to_metrics(const stepwell_metric* metrics) {
  Metrics all;
  for (required(metrics, "the metrics"); metrics->name != nullptr; ++metrics) {
    all[metrics->name] = metrics->value;
  }
  return all;
}

DType to_dtype(const char* name, const std::string& whose) {
  if (const std::optional<DType> dtype = parse_dtype(text_or_empty(name))) return *dtype;
  throw invalid(
      "{} has the dtype '{}'; use a name of the safetensors format, such as F32, BF16 or I64",
      whose, text_or_empty(name));
}

Device to_device(int on_gpu, int gpu) {
  return on_gpu != 0 ? Device{Device::Kind::kCuda, gpu} : Device{};
}

LogSink to_log_sink(stepwell_log log, void* context) {
  if (log == nullptr) return {};
  return [log, context](LogLevel level, std::string_view message) {
    log(context, static_cast<int>(level), std::string(message).c_str());
  };
}

Shape to_shape(const int64_t* sizes, std::size_t dims) {
  if (dims > kMaxDims) {
    throw invalid("a tensor has at most {} dimensions, not {}", kMaxDims, dims);
  }
  if (dims == 0) return {};
  return {required(sizes, "a tensor's shape"), sizes + dims};
}

TensorView to_view(const stepwell_tensor& tensor) {
  const char* name = required(tensor.name, "a tensor's name");
  TensorView view{tensor.data, to_dtype(tensor.dtype, fmt::format("the tensor '{}'", name)),
                  to_shape(tensor.shape, tensor.dims), to_device(tensor.on_gpu, tensor.gpu)};
  if (view.data == nullptr && element_count(view.shape) > 0) {
    throw invalid("the tensor '{}' has no memory; set its data", name);
  }
  return view;
}

void check_callback(int result, const std::string& what) {
  if (result != 0) throw make_error(ErrorCode::kFailed, "{} returned {}", what, result);
}

}  // namespace stepwell::c_api

// The text is a literal, so it ends with a zero.
// NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage)
const char* stepwell_version() { return stepwell::version().data(); }

const char* stepwell_error_message() { return stepwell::c_api::last_failure.message; }

int stepwell_error_logged() { return stepwell::c_api::last_failure.logged ? 1 : 0; }

int stepwell_exit_status(stepwell_status status) {
  return status == STEPWELL_OK ? 0 : stepwell::exit_status(stepwell::c_api::to_error_code(status));
}
