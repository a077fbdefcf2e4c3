#include "transport/tcp_links.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/patience.h"
#include "base/wire.h"

namespace stepwell {

struct Caller {
  std::int64_t generation = 0;
  int rank = 0;

  auto operator<=>(const Caller&) const = default;
};
STEPWELL_WIRE_FIELDS(Caller, it.generation, it.rank)

// A call can come before this process has heard of its generation.
class Switchboard::Calls {
 public:
  void add(Caller caller, Descriptor socket) {
    const std::lock_guard lock(mutex_);
    waiting_[caller] = std::move(socket);
  }

  [[nodiscard]] Descriptor take(Caller caller) {
    const std::lock_guard lock(mutex_);
    waiting_.erase(waiting_.begin(), waiting_.lower_bound({caller.generation, 0}));
    auto call = waiting_.extract(caller);
    return call ? std::move(call.mapped()) : Descriptor();
  }

 private:
  std::mutex mutex_;
  std::map<Caller, Descriptor> waiting_;
};

class Switchboard::TcpLinks final : public Links {
 public:
  TcpLinks(Switchboard& board, Ranks ranks)
      : Links(ranks.rank, static_cast<int>(ranks.addresses.size())),
        board_(board),
        ranks_(std::move(ranks)),
        peers_(ranks_.addresses.size()) {}

  void send(Bytes bytes, int to) override {
    if (!bytes.empty()) busy_with(to).sends.push_back(bytes);
  }

  void receive(MutableBytes bytes, int from) override {
    if (!bytes.empty()) busy_with(from).receives.push_back(bytes);
  }

  void wait(const Poll& poll) override {
    std::optional<Patience> patience;
    for (bool moved = advance(); !busy_.empty(); moved = advance()) {
      if (poll) poll();
      if (moved || !patience) patience.emplace(true);
      if (const Duration nap = patience->pause(); nap > Duration::zero()) sleep_until_ready(nap);
    }
  }

  void progress() override { (void)advance(); }

  [[nodiscard]] bool has_received(Bytes room, int from) const override {
    return std::ranges::none_of(peers_.at(from)->receives,
                                [&](Bytes rest) { return &rest.back() == &room.back(); });
  }

  // Nothing moves between calls, so no memory needs keeping.
  void abandon(std::shared_ptr<void> /*memory*/) noexcept override { busy_.clear(); }

 private:
  struct Peer {
    Descriptor socket;
    std::deque<Bytes> sends;
    std::deque<MutableBytes> receives;

    [[nodiscard]] bool idle() const { return sends.empty() && receives.empty(); }
  };

  Peer& busy_with(int other) {
    std::unique_ptr<Peer>& peer = peers_.at(static_cast<std::size_t>(other));
    if (!peer) peer = std::make_unique<Peer>(other < rank ? call(other) : Descriptor());
    if (peer->idle()) busy_.push_back(other);
    return *peer;
  }

  Descriptor call(int other) try {
    return connect(board_.loop_, Invitation::decode(ranks_.addresses[other]),
                   wire::encode(Caller{ranks_.generation, rank}), ranks_.connect_timeout,
                   ranks_.poll)
        ->take_socket();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kTimeout) throw;
    throw make_error(ErrorCode::kRankFailed, "rank {} cannot reach rank {}: {}", rank, other,
                     error.what());
  }

  // Returns whether any byte has moved.
  bool advance() {
    bool moved = false;
    for (const int other : busy_) {
      Peer& peer = *peers_[other];
      if (!peer.socket) peer.socket = board_.calls_->take({ranks_.generation, other});
      if (!peer.socket) continue;
      moved |= drain(peer.sends, other, [&](Bytes bytes) {
        return ::send(peer.socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
      });
      moved |= drain(peer.receives, other, [&](MutableBytes bytes) {
        return recv(peer.socket.get(), bytes.data(), bytes.size(), 0);
      });
    }
    std::erase_if(busy_, [&](int other) { return peers_[other]->idle(); });
    return moved;
  }

  template <typename Span, typename Move>
  bool drain(std::deque<Span>& queue, int other, Move move) const {
    bool moved = false;
    while (!queue.empty()) {
      const ssize_t count = move(queue.front());
      if (count < 0 && (errno == EAGAIN || errno == EINTR)) break;
      if (count <= 0) {
        throw make_error(ErrorCode::kRankFailed, "the link between ranks {} and {} broke: {}", rank,
                         other, count < 0 ? errno_text(errno) : "it was closed");
      }
      moved = true;
      queue.front() = queue.front().subspan(static_cast<std::size_t>(count));
      if (!queue.front().empty()) break;
      queue.pop_front();
    }
    return moved;
  }

  void sleep_until_ready(Duration limit) const {
    std::vector<pollfd> sockets;
    sockets.reserve(busy_.size());
    for (const int other : busy_) {
      const Peer& peer = *peers_[other];
      const int events = (peer.sends.empty() ? 0 : POLLOUT) | (peer.receives.empty() ? 0 : POLLIN);
      sockets.push_back({peer.socket.get(), static_cast<short>(events), 0});
    }
    const timespec timeout{0, limit.count()};
    ppoll(sockets.data(), sockets.size(), &timeout, nullptr);
  }

  Switchboard& board_;
  Ranks ranks_;
  std::vector<std::unique_ptr<Peer>> peers_;  // by rank; the higher of two ranks calls
  std::vector<int> busy_;
};

Switchboard::Switchboard(EventLoop& loop, Listener::Scope scope, int most_peers)
    : loop_(loop),
      calls_(std::make_shared<Calls>()),
      listener_(loop, scope, most_peers,
                [calls = calls_](const auto& connection, const std::string& greeting) {
                  if (const auto caller = wire::decode<Caller>(greeting)) {
                    calls->add(*caller, connection->take_socket());
                  }
                }) {}

std::shared_ptr<Links> Switchboard::open(Ranks ranks) {
  return std::make_shared<TcpLinks>(*this, std::move(ranks));
}

}  // namespace stepwell
