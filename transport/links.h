#pragma once

#include <atomic>

#include "base/bytes.h"
#include "transport/communicator.h"

namespace stepwell {

// Moves bytes between any two ranks of a group, without MPI.
class Links {
 public:
  Links(int own_rank, int ranks) : rank(own_rank), size(ranks) {}
  virtual ~Links() = default;

  // These only start a transfer, of any size. Between two ranks, transfers match in order.
  virtual void send(Bytes bytes, int to) = 0;
  virtual void receive(MutableBytes bytes, int from) = 0;

  // Until all that were started are done. After a throw, the links are of no more use.
  virtual void wait(const Poll& poll) = 0;

  // As Network's.
  virtual void progress() {}
  [[nodiscard]] virtual bool has_received(Bytes /*room*/, int /*from*/) const { return false; }
  virtual void abandon(std::shared_ptr<void> memory) noexcept = 0;

  // Other links between the same ranks, or null if there can be none. All ranks ask in one order.
  [[nodiscard]] virtual std::shared_ptr<Links> duplicate() { return nullptr; }
  // Also where runs have no need for links of their own.
  [[nodiscard]] virtual std::shared_ptr<Links> duplicate_anyway() { return nullptr; }

  // For messages: the ranks with unfinished transfers, and what this rank's links run over.
  [[nodiscard]] virtual std::vector<int> awaited() const { return {}; }
  [[nodiscard]] virtual Carrier carrier() const { return {"the program's own exchange"}; }

  void send_text(const std::string& text, int to, const Poll& poll);
  [[nodiscard]] std::string receive_text(int from, const Poll& poll);

  // Replaces `message` with rank 0's.
  void broadcast(std::string& message, const Poll& poll);
  [[nodiscard]] std::vector<std::string> all_gather(const std::string& mine, const Poll& poll);

  // A barrier. Returns the bits that any rank has set.
  [[nodiscard]] std::uint8_t meet(std::uint8_t flags, const Poll& poll);

  const int rank;
  const int size;
  // Set by Communicator::mark_broken, for all duplicates.
  std::shared_ptr<std::atomic<bool>> job_failed = std::make_shared<std::atomic<bool>>();
};

// A collective. Unless the links have duplicates, the ranks use their runs from one thread. Tests
// name a `host` in place of the true one.
[[nodiscard]] std::shared_ptr<Communicator> open_links(std::shared_ptr<Links> links,
                                                       const Poll& poll,
                                                       const std::string& host = {});

// Those of Group::from_exchange.
[[nodiscard]] std::shared_ptr<Links> exchange_links(int rank, int size, Group::Exchange exchange);

}  // namespace stepwell
