#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <vector>

#include "storage/stores/store.h"
#include "transport/control.h"
#include "worker/task_thread.h"

// Lets a rank that cannot reach a store use it through one that can, on a connection of its own. A
// call lasts as long as that store takes, like a call to a disk: the master keeps the deadlines of
// saves and of start-up, and the end of the job closes the relay.
namespace stepwell {

class RelayChannel;

// All relay connections of one rank. It must go before their event loop does.
class Relays {
 public:
  Relays() = default;
  ~Relays();
  Relays(const Relays&) = delete;
  Relays& operator=(const Relays&) = delete;

  // The end that has the store. A caller that `forwards` the calls of others gets a thread of its
  // own, since ranks could otherwise wait for each other's threads in a circle.
  void serve(const std::shared_ptr<Connection>& connection, std::shared_ptr<Store> store,
             bool forwards);

  // The other end. It does what writing shards and reading checkpoints need, and no more.
  [[nodiscard]] std::shared_ptr<Store> use(const std::shared_ptr<Connection>& connection,
                                           std::string url);

  // Makes every call in progress, and every later one, fail.
  void close();

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<RelayChannel>> channels_;
  // A few threads serve all other callers, which bounds this rank's memory.
  std::array<std::unique_ptr<TaskThread>, 4> servers_;
  std::size_t served_ = 0;
  std::vector<std::unique_ptr<TaskThread>> own_servers_;
};

}  // namespace stepwell
