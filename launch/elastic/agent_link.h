#pragma once

#include <poll.h>

#include <array>
#include <memory>

#include "base/env.h"
#include "base/temporary_folder.h"
#include "launch/console.h"
#include "launch/elastic/agent_messages.h"
#include "launch/elastic/whole_lines.h"
#include "launch/plan.h"
#include "transport/control.h"

namespace stepwell::launch {

// `launch`'s end of one agent: the process that starts it, and its connection.
class AgentLink {
 public:
  // `invitation` is in hex. Throws kInvalid if the launcher cannot be started.
  AgentLink(const LaunchPlan& plan, std::string host, std::int64_t number,
            const std::string& invitation, Instant now);

  [[nodiscard]] const std::string& host() const { return host_; }
  [[nodiscard]] bool connected() const { return connection_ != nullptr; }
  [[nodiscard]] bool released() const { return released_.has_value(); }
  [[nodiscard]] bool owns(pid_t pid) const { return child_.owns(pid); }

  void attach(std::shared_ptr<Connection> connection, Instant now);
  void heard(Instant now) { heard_at_ = now; }

  // Orders wait until the agent has connected.
  void send(const ToAgent& order);
  void start(to_agent::Start order);

  void watch(std::vector<pollfd>& inputs);
  void relay(Console& console);

  // Why the agent must be given up, as in "was lost".
  [[nodiscard]] std::optional<std::string> fault(Instant now, Duration patience);

  // The agent ends its members and exits. One that is `lost` is not waited for, or listened to.
  void release(Instant now, bool lost);

  // After `release`: whether this object can go without a wait.
  [[nodiscard]] bool over(Instant now);

 private:
  std::string host_;
  Duration host_timeout_;
  std::unique_ptr<TemporaryFolder> folder_;  // mpirun's
  Child child_;
  std::array<WholeLines, 2> lines_;
  std::shared_ptr<Connection> connection_;
  std::vector<std::string> waiting_;
  Instant heard_at_;
  std::optional<Instant> released_;
  bool lost_ = false;
};

[[nodiscard]] bool is_this_host(const std::string& host);

}  // namespace stepwell::launch
