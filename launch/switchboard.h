#pragma once

#include "launch/plan.h"
#include "transport/launch_calls.h"

namespace stepwell::launch {

// Takes the calls that ranks and keepers make to `launch`, on a thread of its own.
class Switchboard {
 public:
  // `name` is the last word of the caller's greeting.
  using Service = std::function<void(const std::shared_ptr<Connection>&, const std::string& name)>;

  explicit Switchboard(const LaunchPlan& plan);
  ~Switchboard() { loop_.stop(); }
  Switchboard(const Switchboard&) = delete;
  Switchboard& operator=(const Switchboard&) = delete;

  // Whoever gives a service stops the loop before it goes.
  void serve(std::string_view name, Service service);
  [[nodiscard]] EventLoop& loop() { return loop_; }

  // The value of kLaunchLinkVariable, which holds a secret.
  [[nodiscard]] const std::string& link() const { return link_; }

 private:
  void answer(const std::shared_ptr<Connection>& caller, const std::string& greeting);

  EventLoop loop_;
  std::map<std::string, Service> services_;
  std::optional<Listener> listener_;
  std::string link_;
};

}  // namespace stepwell::launch
