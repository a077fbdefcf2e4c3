#pragma once

#include <string>
#include <string_view>
#include <utility>

namespace stepwell::launch {

// Holds an unfinished line back, so that streams which share an output do not mix within a line.
class WholeLines {
 public:
  // What can be passed on. A carriage return ends a line too, since progress bars use no other.
  [[nodiscard]] std::string feed(std::string_view bytes) {
    constexpr std::size_t kMostHeld = 1 << 16;
    const std::size_t end = bytes.find_last_of("\r\n") + 1;
    std::string lines = end == 0 ? "" : finish().append(bytes.substr(0, end));
    held_ += bytes.substr(end);
    return held_.size() > kMostHeld ? lines + finish() : lines;
  }

  [[nodiscard]] std::string finish() { return std::exchange(held_, {}); }

 private:
  std::string held_;
};

}  // namespace stepwell::launch
