#pragma once

#include <stepwell/group.h>

#include <map>
#include <memory>
#include <optional>

#include "tools/sweep/queue.h"
#include "transport/control.h"

namespace stepwell::sweep {

// What rank 0 has made of the arguments, which it alone reads.
struct SweepTerms {
  int refused = 0;  // the exit status, if there is no sweep to run
  std::string root{};
  int jobs = 1;  // for each rank
  int threads = 1;
  Duration timeout{0};
  std::string invitation{};
  std::string version{};
};

// The connections between a sweep's master and its other ranks. MPI carries only the invitation, so
// that waiting ranks leave their cores to the trials. What arrives goes into the inbox, and a peer
// that dies or falls silent shows there as PeerLost.
class SweepLinks {
 public:
  SweepLinks(Group group, SweepInbox& inbox) : group_(std::move(group)), inbox_(inbox) {}
  ~SweepLinks();
  SweepLinks(const SweepLinks&) = delete;
  SweepLinks& operator=(const SweepLinks&) = delete;

  // Every rank calls this, and gets rank 0's terms. Unless they are a refusal, it connects them.
  SweepTerms agree(SweepTerms terms);

  void send(int rank, const SweepMessage& message);
  void drop(int rank);

  // Sends what is queued. With `rank_lost`, this process will not wait for the others at its exit.
  void close(bool rank_lost);

  [[nodiscard]] int size() const { return group_.size(); }

  // "rank 2 (node07)".
  [[nodiscard]] std::string name(int rank) const;

 private:
  struct Peer {
    std::shared_ptr<Connection> connection;
    std::string host;
    int rank = 0;
  };

  void admit_ranks(Duration timeout);
  void keep_in_touch(const Peer& peer, Duration timeout);

  Group group_;
  SweepInbox& inbox_;
  std::optional<EventLoop> loop_;
  Queue<Peer> arrivals_;
  std::optional<Listener> listener_;
  std::map<int, Peer> peers_;
};

}  // namespace stepwell::sweep
