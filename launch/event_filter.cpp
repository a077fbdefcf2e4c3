#include "launch/event_filter.h"

#include <utility>

#include "base/words.h"

namespace stepwell::launch {
namespace {

constexpr std::size_t kMaxLineBytes = 512;

// Drops what `mpirun --tag-output` or `srun --label` put before an event, but not a progress bar.
std::string_view without_label(std::string_view text) {
  const std::size_t start = text.rfind('\n') + 1;
  const std::string_view label = trimmed(text.substr(start));
  const bool from_mpirun = (label.ends_with("<stderr>:") || label.ends_with("<stdout>:")) &&
                           label.find('<') == label.rfind('<');
  const bool from_srun = label.ends_with(':') && whole_number(label.substr(0, label.size() - 1));
  const bool redrawn = text.find('\r', start) != std::string_view::npos;
  return (from_mpirun || from_srun) && !redrawn ? text.substr(0, start) : text;
}

}  // namespace

EventFilter::Output EventFilter::feed(std::string_view bytes) {
  Output output;
  held_ += bytes;
  std::string_view rest = held_;
  for (;;) {
    const std::size_t start = rest.find(marker_);
    if (start == std::string_view::npos) break;
    pass(without_label(rest.substr(0, start)), output);
    rest.remove_prefix(start);
    const std::size_t end = rest.find('\n');
    if (end == std::string_view::npos) {
      held_ = rest.size() > kMaxEventBytes ? "" : std::string(rest);
      return output;
    }
    output.events.emplace_back(rest.substr(marker_.size(), end - marker_.size()));
    rest.remove_prefix(end + 1);
  }
  const std::size_t at = rest.rfind('@');
  const bool may_begin = at != std::string_view::npos && marker_.starts_with(rest.substr(at));
  const std::size_t sure = may_begin ? at : rest.size();
  pass(rest.substr(0, sure), output);
  held_ = std::string(rest.substr(sure));
  return output;
}

std::string EventFilter::finish() {
  const std::string held = std::exchange(held_, {});
  return held.starts_with(marker_) ? "" : held;
}

void EventFilter::pass(std::string_view text, Output& output) {
  output.text += text;
  for (const char c : text) {
    if (c != '\n' && c != '\r') {
      if (line_.size() < kMaxLineBytes) line_ += c;
    } else if (!line_.empty()) {
      output.lines.push_back(std::exchange(line_, {}));
    }
  }
}

}  // namespace stepwell::launch
