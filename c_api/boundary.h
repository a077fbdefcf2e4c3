#pragma once

// What every C function does on its way in and out: checks its arguments, and catches.

#include <stepwell/error.h>
#include <stepwell/keep.h>
#include <stepwell/logging.h>
#include <stepwell/stepwell.h>
#include <stepwell/tensor.h>

#include <string>
#include <vector>

namespace stepwell::c_api {

// Keeps the exception being handled as this thread's last failure.
stepwell_status remember_current_error() noexcept;

template <typename Work>
stepwell_status catching(Work work) noexcept {
  try {
    work();
    return STEPWELL_OK;
  } catch (...) {
    return remember_current_error();
  }
}

[[noreturn]] void refuse_null(const char* what);

template <typename Pointer>
Pointer required(Pointer pointer, const char* what) {
  if (pointer == nullptr) refuse_null(what);
  return pointer;
}

// `make` returns a new handle, or null.
template <typename Handle, typename Make>
stepwell_status give_handle(Handle** result, Make make) noexcept {
  return catching([&] {
    *required(result, "the place for the new handle") = nullptr;
    *result = make();
  });
}

// The size of each struct in the first release, below which no caller's can be. When a struct
// grows, give it its earlier size here.
template <typename Struct>
constexpr std::size_t kFirstSize = sizeof(Struct);
template <>
inline constexpr std::size_t kFirstSize<stepwell_tensor> = offsetof(stepwell_tensor, subset);
template <>
inline constexpr std::size_t kFirstSize<stepwell_run_options> =
    offsetof(stepwell_run_options, step_timeout);

void check_size(const void* given, std::size_t first_size, const char* type);
void copy_in(const void* given, void* known, std::size_t known_size, const char* type);
void copy_out(const void* known, std::size_t known_size, void* given);

// The caller may have been compiled with an older or a newer header.
template <typename Struct>
Struct read_sized(const Struct* given, const char* type) {
  check_size(given, kFirstSize<Struct>, type);
  Struct known{};
  copy_in(given, &known, sizeof known, type);
  return known;
}

template <typename Struct>
void write_sized(const Struct& known, Struct* given, const char* type) {
  check_size(given, kFirstSize<Struct>, type);
  copy_out(&known, sizeof known, given);
}

[[nodiscard]] inline std::string text_or_empty(const char* text) {
  return text != nullptr ? text : "";
}

[[nodiscard]] Duration to_duration(double seconds, const char* what, Duration for_zero = {});
[[nodiscard]] std::vector<std::string> to_names(const char* const* names);
[[nodiscard]] Settings to_settings(const stepwell_setting* settings);
[[nodiscard]] Metrics to_metrics(const stepwell_metric* metrics);
[[nodiscard]] DType to_dtype(const char* name, const std::string& whose);
[[nodiscard]] Device to_device(int on_gpu, int gpu);
[[nodiscard]] LogSink to_log_sink(stepwell_log log, void* context);
[[nodiscard]] Shape to_shape(const int64_t* sizes, std::size_t dims);
[[nodiscard]] TensorView to_view(const stepwell_tensor& tensor);
[[nodiscard]] ErrorCode to_error_code(stepwell_status status) noexcept;

// Throws if a callback returned anything but 0.
void check_callback(int result, const std::string& what);

}  // namespace stepwell::c_api
