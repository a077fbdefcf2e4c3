#include "tools/report/figures.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "base/words.h"

namespace stepwell::report {

double share_of(Duration part, Duration whole) {
  return whole > Duration::zero() ? std::min(to_seconds(part) / to_seconds(whole), 1.0) : 0;
}

std::string format_share(double share) { return fmt::format("{:.1f}%", 100 * share); }

std::string format_rank_hours(double rank_hours) {
  return fmt::format("{:.{}f}", rank_hours, rank_hours < 1 ? 4 : 1);
}

std::string_view label_of(const RunStatus::Costs::Cause& cause) {
  static const std::map<std::string_view, std::string_view> labels{
      {"start_up", "start-up"},
      {"save_pauses", "save pauses"},
      {"steps_redone", "steps done again"},
      {"slow_ranks", "waiting for slow ranks"},
      {"between_jobs", "between jobs"}};
  const auto found = labels.find(cause.name);
  return found != labels.end() ? found->second : cause.name;
}

std::string faults_of(const RunStatus::Costs::Host& host) {
  std::vector<std::string> faults;
  if (host.failures > 0) faults.push_back(count_of(host.failures, "failure"));
  if (host.stalls > 0) faults.push_back(count_of(host.stalls, "stall"));
  if (host.slow > Duration::zero()) faults.push_back(format_duration(host.slow) + " of slowness");
  return join(faults, ", ");
}

std::string describe(const RunStatus::Slow& slow) {
  const std::string ranks = format_ranks(slow.ranks);
  return fmt::format("{} {} {:.1f} times as long as the others",
                     slow.whole_host ? fmt::format("host {} ({})", slow.host, ranks)
                                     : fmt::format("{} ({})", ranks, slow.host),
                     slow.whole_host || slow.ranks.size() == 1 ? "takes" : "take", slow.factor);
}

std::string describe(const RunStatus::Stall& stall) {
  return fmt::format("{} at step {}, from {}", format_duration(stall.length), stall.step,
                     format_time(stall.since_unix_ms));
}

std::string ranks_of(const RunStatus::Stack& stack) {
  if (std::ssize(stack.ranks) >= stack.count) return format_ranks(stack.ranks);
  return fmt::format("{} ranks, among them {}", stack.count, format_ranks(stack.ranks));
}

}  // namespace stepwell::report
