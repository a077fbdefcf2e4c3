#pragma once

#include <fmt/core.h>
#include <stepwell/logging.h>

#include <utility>

namespace stepwell {

// Formats messages and makes them safe for a terminal before they reach a sink.
class Logger {
 public:
  explicit Logger(LogSink sink = {});

  template <typename... Args>
  void info(fmt::format_string<Args...> format, Args&&... args) const {
    write(LogLevel::kInfo, fmt::format(format, std::forward<Args>(args)...));
  }

  template <typename... Args>
  void warn(fmt::format_string<Args...> format, Args&&... args) const {
    write(LogLevel::kWarning, fmt::format(format, std::forward<Args>(args)...));
  }

  // For commands, which may go on after an error. The library throws instead.
  template <typename... Args>
  void error(fmt::format_string<Args...> format, Args&&... args) const {
    write(LogLevel::kError, fmt::format(format, std::forward<Args>(args)...));
  }

  void write(LogLevel level, std::string_view message) const;

 private:
  LogSink sink_;
};

// Writes all of `text` to a descriptor. Returns 0, or the errno of the failure.
int write_fully(int descriptor, std::string_view text) noexcept;

}  // namespace stepwell
