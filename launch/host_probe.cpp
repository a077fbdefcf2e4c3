#include <list>

#include "base/temporary_folder.h"
#include "base/words.h"
#include "launch/plan.h"

namespace stepwell::launch {
namespace {

constexpr std::size_t kMostAtOnce = 32;
constexpr std::size_t kMaxOutputBytes = 4096;

// Open MPI's programs share one folder below TMPDIR, and one that ends removes it under another
// that is starting. A probe that failed so would have a healthy host left out.
Invocation apart_in(const TemporaryFolder& folder, Invocation invocation) {
  invocation.environment["TMPDIR"] = folder.path();
  return invocation;
}

class Probe {
 public:
  Probe(const LaunchPlan& plan, const std::string& host)
      : host_(host),
        limit_(plan.host_timeout),
        child_(apart_in(folder_, plan.launcher.probe(host)), Child::Errors::kPiped) {}

  [[nodiscard]] const std::string& host() const { return host_; }

  // Nothing while it runs; then what is wrong, which is empty for a good host.
  [[nodiscard]] std::optional<std::string> verdict() {
    const std::optional<int> status = child_.status();
    output_ += child_.errors().read() + child_.output().read();
    output_.resize(std::min(output_.size(), kMaxOutputBytes));
    if (status == 0) return "";
    if (status) return first_words().value_or("mpirun ended with " + describe_status(*status));
    if (SteadyClock::now() - began_ < limit_) return std::nullopt;
    return fmt::format("no answer within {} (--host-timeout)", format_duration(limit_));
  }

 private:
  // ssh's complaint comes before mpirun's general advice.
  [[nodiscard]] std::optional<std::string> first_words() const {
    for (const std::string_view line : split(output_, "\r\n")) {
      if (!line.starts_with("---") && !line.starts_with("Warning:")) return std::string(line);
    }
    return std::nullopt;
  }

  std::string host_;
  Duration limit_;
  TemporaryFolder folder_{"a probe of the hosts"};
  Child child_;
  SteadyClock::time_point began_ = SteadyClock::now();
  std::string output_;
};

}  // namespace

std::map<std::string, std::string> find_unreachable(const LaunchPlan& plan,
                                                    const std::vector<std::string>& hosts,
                                                    StopRequest& stop) {
  std::map<std::string, std::string> unreachable;
  std::list<Probe> running;
  auto next = hosts.begin();
  while ((next != hosts.end() || !running.empty()) && !stop.requested()) {
    while (next != hosts.end() && running.size() < kMostAtOnce) running.emplace_back(plan, *next++);
    stop.wait(std::chrono::milliseconds(100));
    running.remove_if([&](Probe& probe) {
      const std::optional<std::string> problem = probe.verdict();
      if (problem && !problem->empty()) unreachable[probe.host()] = *problem;
      return problem.has_value();
    });
  }
  return unreachable;
}

}  // namespace stepwell::launch
