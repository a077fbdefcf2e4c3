#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace stepwell::launch {

inline constexpr const char* kTokenVariable = "STEPWELL_LAUNCH_TOKEN";
inline constexpr std::size_t kTokenDigits = 16;

// Separates the ranks' lines `@stepwell TOKEN JSON` from one stream of a job's output.
class EventFilter {
 public:
  static constexpr std::size_t kMaxEventBytes = 1 << 20;

  struct Output {
    std::string text;                 // to pass on at once
    std::vector<std::string> events;  // their JSON
    std::vector<std::string> lines;   // the start of each line that `text` completes
  };

  explicit EventFilter(const std::string& token) : marker_("@stepwell " + token + " ") {}

  [[nodiscard]] Output feed(std::string_view bytes);

  // At the end of the stream: text that was held back because it could have begun an event.
  [[nodiscard]] std::string finish();

 private:
  void pass(std::string_view text, Output& output);

  std::string marker_;
  std::string held_;
  std::string line_;
};

}  // namespace stepwell::launch
