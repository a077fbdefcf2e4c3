#include "base/logger.h"

#include <poll.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <unistd.h>

#include <cerrno>

#include "base/lines.h"

namespace stepwell {

LogSink standard_error_sink() {
  // Kept out of spdlog's registry, which belongs to the program around us.
  auto logger = std::make_shared<spdlog::logger>("stepwell",
                                                 std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern("%Y-%m-%d %H:%M:%S.%e %v");
  return [logger](LogLevel level, std::string_view message) {
    if (level == LogLevel::kInfo) logger->info("{}", message);
    if (level == LogLevel::kWarning) logger->warn("warning: {}", message);
    if (level == LogLevel::kError) logger->error("error: {}", message);
  };
}

Logger::Logger(LogSink sink) : sink_(sink ? std::move(sink) : standard_error_sink()) {}

void Logger::write(LogLevel level, std::string_view message) const {
  sink_(level, as_message(message));
}

int write_fully(int descriptor, std::string_view text) noexcept {
  while (!text.empty()) {
    const ssize_t written = write(descriptor, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(static_cast<std::size_t>(written));
    } else if (errno == EAGAIN) {
      // Another process that shares the descriptor has made it non-blocking.
      pollfd ready{descriptor, POLLOUT, 0};
      poll(&ready, 1, -1);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

}  // namespace stepwell
