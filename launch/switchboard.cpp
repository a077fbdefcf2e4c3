#include "launch/switchboard.h"

#include <sstream>

#include "base/error.h"
#include "base/text.h"

namespace stepwell::launch {

Switchboard::Switchboard(const LaunchPlan& plan) {
  const std::vector<Host>& hosts = plan.restarts.hosts;
  const bool here =
      hosts.empty() ? !in_allocation() : hosts.size() == 1 && hosts[0].name == "localhost";
  services_[std::string(kMeetingService)] = [posted = std::map<std::string, std::string>()](
                                                const auto& caller,
                                                const std::string& name) mutable {
    const std::size_t at = name.find('=');
    if (at != std::string::npos) posted[name.substr(0, at)] = name.substr(at + 1);
    reply_with(*caller, [&] { return posted[name.substr(0, at)]; });
  };
  // Most jobs never call, and must start all the same.
  try {
    listener_.emplace(loop_, here ? Listener::Scope::kLoopback : Listener::Scope::kAllInterfaces,
                      2 * plan.restarts.ranks, std::bind_front(&Switchboard::answer, this));
    link_ = to_hex(listener_->invitation().encode());
  } catch (const Error& error) {
    link_ = error.what();
  }
}

void Switchboard::serve(std::string_view name, Service service) {
  loop_.post([this, name = std::string(name), service = std::move(service)] {
    services_[name] = service;
  });
}

void Switchboard::answer(const std::shared_ptr<Connection>& caller, const std::string& greeting) {
  std::string theirs;
  std::string service;
  std::string name;
  std::istringstream(greeting) >> theirs >> service >> name;
  if (theirs == version() && services_.contains(service)) return services_[service](caller, name);
  reply_with(*caller, [&]() -> std::string {
    throw invalid("`launch` is of stepwell {} and the job of {}; install one version on every host",
                  version(), theirs);
  });
}

}  // namespace stepwell::launch
