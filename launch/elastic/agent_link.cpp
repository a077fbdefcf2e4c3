#include "launch/elastic/agent_link.h"

#include <filesystem>

#include "base/machine.h"
#include "launch/elastic/agent.h"

namespace stepwell::launch {
namespace {

// For a launcher to pass on the agent's last output, and then to answer TERM.
constexpr Duration kReleasePatience = std::chrono::seconds(3);
constexpr Duration kTermPatience = std::chrono::seconds(1);

// The user's options, such as -x, need the launcher even here.
bool starts_directly(const Launcher& launcher, const std::string& host) {
  return launcher.kind != Launcher::Kind::kSrun && is_this_host(host) &&
         launcher.options.size() == launcher.options_unused_on_host().size();
}

// Open MPI's programs share one folder below TMPDIR, and one that ends removes it under another.
std::unique_ptr<TemporaryFolder> folder_for(const Launcher& launcher, const std::string& host) {
  if (launcher.kind != Launcher::Kind::kMpirun || starts_directly(launcher, host)) return nullptr;
  return std::make_unique<TemporaryFolder>("mpirun");
}

Invocation agent_invocation(const Launcher& launcher, const std::string& host, std::int64_t number,
                            const std::string& invitation, const TemporaryFolder* folder) {
  // Read once: the link changes if the program is installed anew under a job.
  static const std::string program = std::filesystem::read_symlink("/proc/self/exe");
  const std::vector<std::string> words{program, std::string(kAgentCommand), std::to_string(number)};
  const Variables variables{{kRendezvousVariable, invitation}};
  if (starts_directly(launcher, host)) return {words, variables};
  Invocation invocation = launcher.on_host(host, words, variables);
  if (folder != nullptr) invocation.environment["TMPDIR"] = folder->path();
  return invocation;
}

}  // namespace

bool is_this_host(const std::string& host) {
  return host == "localhost" || same_host(host, host_name());
}

AgentLink::AgentLink(const LaunchPlan& plan, std::string host, std::int64_t number,
                     const std::string& invitation, Instant now)
    : host_(std::move(host)),
      host_timeout_(plan.host_timeout),
      folder_(folder_for(plan.launcher, host_)),
      child_(agent_invocation(plan.launcher, host_, number, invitation, folder_.get()),
             Child::Errors::kPiped),
      heard_at_(now) {}

void AgentLink::attach(std::shared_ptr<Connection> connection, Instant now) {
  connection_ = std::move(connection);
  heard_at_ = now;
  for (std::string& frame : std::exchange(waiting_, {})) connection_->send(std::move(frame));
}

void AgentLink::send(const ToAgent& order) {
  if (connection_) return connection_->send(wire::encode(order));
  if (!released_) waiting_.push_back(wire::encode(order));
}

void AgentLink::start(to_agent::Start order) {
  if (folder_) order.launchers_tmpdir = folder_->path();
  order.tmpdir = environment_variable("TMPDIR");
  send(order);
}

void AgentLink::watch(std::vector<pollfd>& inputs) {
  inputs.push_back({child_.output().descriptor(), POLLIN, 0});
  inputs.push_back({child_.errors().descriptor(), POLLIN, 0});
}

void AgentLink::relay(Console& console) {
  const bool ended = child_.status().has_value();
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    WholeLines& lines = lines_[stream == STDOUT_FILENO ? 0 : 1];
    std::string text =
        lines.feed((stream == STDOUT_FILENO ? child_.output() : child_.errors()).read());
    if (ended) text += lines.finish();
    if (!lost_) console.pass_on(stream, text);
  }
}

std::optional<std::string> AgentLink::fault(Instant now, Duration patience) {
  if (connection_) {
    if (now - heard_at_ <= patience) return std::nullopt;
    return fmt::format("froze or was cut off: its host has been silent for {}",
                       format_duration(patience));
  }
  if (const std::optional<int> status = child_.status()) {
    return "could not be started: the launcher ended with " + describe_status(*status);
  }
  if (now - heard_at_ <= host_timeout_) return std::nullopt;
  return fmt::format("could not be started: no answer within {} (--host-timeout)",
                     format_duration(host_timeout_));
}

void AgentLink::release(Instant now, bool lost) {
  if (released_) return;
  released_ = now;
  lost_ = lost || !connection_;
  connection_.reset();
  if (lost_) child_.signal(SIGTERM);
}

bool AgentLink::over(Instant now) {
  if (!released_) return false;
  if (!lost_ && now - *released_ > kReleasePatience) {
    released_.reset();
    release(now, true);
  }
  const bool drained = lost_ || !(child_.output().is_open() || child_.errors().is_open());
  if (!(child_.status() && drained) && !(lost_ && now - *released_ > kTermPatience)) return false;
  child_.signal_group(SIGKILL);
  return true;
}

}  // namespace stepwell::launch
