#pragma once

#include <mutex>
#include <set>

#include "launch/switchboard.h"
#include "worker/memory/messages.h"

namespace stepwell::launch {

// Starts a keeper on each host that needs one, and watches it. For the switchboard's thread.
class Keepers {
 public:
  using Placed = std::function<std::vector<memory::KeeperInfo>()>;  // throws if one did not start

  Keepers(LaunchPlan plan, Switchboard& switchboard);

  // Only once the loop has stopped.
  ~Keepers();
  Keepers(const Keepers&) = delete;
  Keepers& operator=(const Keepers&) = delete;

  // Calls `done` once the hosts' keepers have started or failed to.
  void place(const memory::to_launch::Place& request, std::function<void(const Placed&)> done);

  void want(const memory::Wanted& wanted);

  [[nodiscard]] bool has(std::int64_t id) const { return keepers_.contains(id); }
  [[nodiscard]] std::vector<memory::KeeperInfo> answering() const;

  // For any thread. The hosts that have stopped answering since the last call, by the plan's names.
  [[nodiscard]] std::set<std::string> take_vanished();

 private:
  struct Keeper {
    std::string started_on;  // as the plan calls that host
    std::unique_ptr<Child> child;
    std::shared_ptr<Connection> link{};
    std::optional<memory::KeeperInfo> info{};  // once it has called
    Duration silence{0};
    std::string output{};
  };
  struct Waiting {
    std::vector<std::string> hosts;
    std::function<void(const Placed&)> done;
  };

  void start_for(const std::string& host);
  void start_spare_for(const std::string& host);
  void start_on(const std::string& name, bool here);
  void admit(const std::shared_ptr<Connection>& link, const std::string& name);
  void tick();
  void lose(std::int64_t id, const std::string& why);
  void answer_waiting();
  [[nodiscard]] const memory::KeeperInfo* on(const std::string& host) const;
  [[nodiscard]] std::vector<memory::KeeperInfo> placed(const std::vector<std::string>& hosts) const;

  const LaunchPlan plan_;
  Switchboard& switchboard_;
  std::map<std::int64_t, Keeper> keepers_;  // by id
  std::int64_t started_ = 0;
  std::vector<Waiting> waiting_;
  std::set<std::string> unfit_;  // to be a spare
  std::mutex mutex_;             // for `vanished_`
  std::set<std::string> vanished_;
  std::string last_failure_;
  Duration silence_limit_{0};
  std::string wanted_ = wire::encode(memory::Wanted{});
};

}  // namespace stepwell::launch
