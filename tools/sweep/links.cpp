#include "tools/sweep/links.h"

#include <thread>

#include "base/error.h"
#include "base/machine.h"
#include "base/words.h"
#include "transport/communicator.h"

namespace stepwell::sweep {

// The version comes first, where any other version can find it.
STEPWELL_WIRE_FIELDS(SweepTerms, it.version, it.refused, it.root, it.jobs, it.threads, it.timeout,
                     it.invitation)

namespace {

constexpr Duration kTimeToPlan = std::chrono::minutes(10);
constexpr Duration kLeastTimeToConnect = std::chrono::seconds(30);
constexpr Duration kTimeToFlush = std::chrono::seconds(5);

}  // namespace

SweepLinks::~SweepLinks() {
  if (loop_) loop_->stop();
}

SweepTerms SweepLinks::agree(SweepTerms terms) {
  if (size() == 1) return terms;
  Communicator& ranks = group_.communicator();
  loop_.emplace();
  if (group_.rank() == 0) {
    listener_.emplace(
        *loop_, ranks.one_host() ? Listener::Scope::kLoopback : Listener::Scope::kAllInterfaces,
        size(), [this](std::shared_ptr<Connection> connection, const std::string& greeting) {
          const std::size_t space = greeting.find(' ');
          arrivals_.push({std::move(connection), greeting.substr(space + 1),
                          whole_number(greeting.substr(0, space)).value_or(0)});
        });
    terms.invitation = listener_->invitation().encode();
    terms.version = version();
  }
  std::string message = wire::encode(terms);
  ranks.broadcast(message, [deadline = std::chrono::steady_clock::now() + kTimeToPlan] {
    if (std::chrono::steady_clock::now() < deadline) return;
    throw make_error(ErrorCode::kTimeout, "the sweep's ranks have not met within {}",
                     format_duration(kTimeToPlan));
  });
  const std::optional<SweepTerms> agreed = wire::decode<SweepTerms>(message);
  if (!agreed || agreed->version != version()) {
    throw make_error(ErrorCode::kMismatch,
                     "rank {} ({}) has stepwell {}, and rank 0 another; install one on every host",
                     group_.rank(), host_name(), version());
  }
  if (agreed->refused != 0) return *agreed;

  const Duration patience = std::max(agreed->timeout, kLeastTimeToConnect);
  if (group_.rank() == 0) {
    admit_ranks(patience);
  } else {
    const Invitation invitation = Invitation::decode(agreed->invitation);
    const std::string greeting = fmt::format("{} {}", group_.rank(), host_name());
    peers_[0] = {stepwell::connect(*loop_, invitation, greeting, patience), invitation.host};
  }
  for (const auto& [rank, peer] : peers_) keep_in_touch(peer, agreed->timeout);
  return *agreed;
}

void SweepLinks::admit_ranks(Duration timeout) {
  while (std::ssize(peers_) < size() - 1) {
    if (const std::optional<Peer> peer = arrivals_.pop(timeout)) {
      if (peer->rank > 0 && peer->rank < size()) peers_[peer->rank] = *peer;
      continue;
    }
    int missing = 1;
    while (peers_.contains(missing)) ++missing;
    throw make_error(ErrorCode::kRankFailed,
                     "rank {} has not reached the master on {} within {}; check the network "
                     "between them",
                     missing, host_name(), format_duration(timeout));
  }
}

// An empty frame says only that its sender lives. Silence is counted in ticks, so that time for
// which this process was suspended is not held against the other.
void SweepLinks::keep_in_touch(const Peer& peer, Duration timeout) {
  const int rank = peer.rank;
  peer.connection->start(
      [this, rank](const std::string& frame) {
        if (frame.empty()) return;
        inbox_.push({rank, wire::decode<SweepMessage>(frame).value_or(
                               PeerLost{"it sent what this stepwell cannot read"})});
      },
      [this, rank](const std::string& reason) { inbox_.push({rank, PeerLost{reason}}); });
  const Duration tick = std::min<Duration>(timeout / 5, std::chrono::seconds(1));
  loop_->every(tick, [=, this, weak = std::weak_ptr(peer.connection), silent = 0]() mutable {
    const std::shared_ptr<Connection> connection = weak.lock();
    if (!connection) return;
    connection->send("");
    silent = connection->quiet_for() > 2 * tick ? silent + 1 : 0;
    if (silent != timeout / tick) return;
    inbox_.push({rank, PeerLost{"it has been silent for " + format_duration(timeout)}});
  });
}

void SweepLinks::send(int rank, const SweepMessage& message) {
  peers_.at(rank).connection->send(wire::encode(message));
}

void SweepLinks::drop(int rank) { peers_.at(rank).connection->close(); }

void SweepLinks::close(bool rank_lost) {
  if (rank_lost) group_.communicator().mark_broken();
  const auto deadline = std::chrono::steady_clock::now() + kTimeToFlush;
  for (const auto& [rank, peer] : peers_) {
    while (!peer.connection->flushed() && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    peer.connection->close();
  }
}

std::string SweepLinks::name(int rank) const {
  return fmt::format("rank {} ({})", rank,
                     peers_.contains(rank) ? peers_.at(rank).host : host_name());
}

}  // namespace stepwell::sweep
