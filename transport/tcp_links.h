#pragma once

#include "transport/control.h"
#include "transport/links.h"

namespace stepwell {

// Where a process takes calls for its own TCP links, for one set of ranks after another. A link is
// made when it is first used, and every wait on it can be given up.
class Switchboard {
 public:
  Switchboard(EventLoop& loop, const Listener::Options& options);

  // It holds a secret.
  [[nodiscard]] std::string address() const { return listener_.invitation().encode(); }

  struct Ranks {
    std::int64_t generation = 0;  // greater each time
    int rank = 0;
    std::vector<std::string> addresses;
    Duration connect_timeout{0};
    Poll poll{};  // while connecting
    bool separate_duplicates = false;
  };

  // They must not outlive this object. A link that breaks throws kRankFailed.
  [[nodiscard]] std::shared_ptr<Links> open(Ranks ranks);

 private:
  class Calls;
  class TcpLinks;

  EventLoop& loop_;
  std::shared_ptr<Calls> calls_;
  Listener listener_;
};

}  // namespace stepwell
