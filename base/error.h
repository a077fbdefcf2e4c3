#pragma once

#include <fmt/core.h>
#include <stepwell/error.h>

#include <string>
#include <utility>

namespace stepwell {

template <typename... Args>
[[nodiscard]] Error make_error(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

// An error for bad usage, config or data.
template <typename... Args>
[[nodiscard]] Error invalid(fmt::format_string<Args...> format, Args&&... args) {
  return {ErrorCode::kInvalid, fmt::format(format, std::forward<Args>(args)...)};
}

// The system's words for an errno value; unlike strerror, safe in threads.
[[nodiscard]] std::string errno_text(int number);

// The exception being handled, as an Error. Call it only inside a catch block.
[[nodiscard]] Error current_error();

[[noreturn]] void check_failed(const char* condition, const char* file, int line);

}  // namespace stepwell

// For invariants, in every build. Bad input gets an Error instead.
#define STEPWELL_CHECK(condition) \
  ((condition) ? void() : ::stepwell::check_failed(#condition, __FILE_NAME__, __LINE__))
