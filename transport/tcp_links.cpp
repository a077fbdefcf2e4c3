#include "transport/tcp_links.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/patience.h"
#include "base/wire.h"
#include "transport/networks.h"

namespace stepwell {

struct Caller {
  std::int64_t generation = 0;
  int rank = 0;
  std::string lineage{};  // of duplicates, such as ".2.1"

  auto operator<=>(const Caller&) const = default;
};
STEPWELL_WIRE_FIELDS(Caller, it.generation, it.rank, it.lineage)

// A call can come before this process has heard of its generation.
class Switchboard::Calls {
 public:
  void add(const Caller& caller, Descriptor socket) {
    const std::lock_guard lock(mutex_);
    waiting_[caller] = std::move(socket);
  }

  [[nodiscard]] Descriptor take(const Caller& caller) {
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
  TcpLinks(Switchboard& board, Ranks ranks, std::string lineage)
      : Links(ranks.rank, static_cast<int>(ranks.addresses.size())),
        board_(board),
        ranks_(std::move(ranks)),
        lineage_(std::move(lineage)),
        peers_(ranks_.addresses.size()) {}

  void send(Bytes bytes, int to) override {
    if (!bytes.empty()) busy_with(to).sends.push_back(bytes);
  }

  void receive(MutableBytes bytes, int from) override {
    if (!bytes.empty()) busy_with(from).receives.push_back(bytes);
  }

  void wait(const Poll& poll) override {
    if (busy_.empty()) return;
    given_up_ = true;
    for (const int other : busy_) {
      if (other < rank && !peers_[other]->socket) peers_[other]->socket = call(other, poll);
    }
    std::optional<Patience> patience;
    for (bool moved = advance(); !busy_.empty(); moved = advance()) {
      if (poll) poll();
      if (moved || !patience) patience.emplace(true);
      const Duration nap = patience->pause();
      if (nap <= Duration::zero()) continue;
      for (const int other : busy_) {
        if (!peers_[other]->socket) check_alive(other);
      }
      sleep_until_ready(nap);
    }
    given_up_ = false;
  }

  void progress() override {
    if (!given_up_) (void)advance();
  }

  [[nodiscard]] bool has_received(Bytes room, int from) const override {
    return std::ranges::none_of(peers_.at(from)->receives,
                                [&](Bytes rest) { return &rest.back() == &room.back(); });
  }

  // Nothing moves between calls, so no memory needs keeping.
  void abandon(std::shared_ptr<void> /*memory*/) noexcept override {
    given_up_ = given_up_ || !busy_.empty();
    busy_.clear();
  }

  std::shared_ptr<Links> duplicate() override {
    return ranks_.separate_duplicates ? duplicate_anyway() : nullptr;
  }

  std::shared_ptr<Links> duplicate_anyway() override {
    auto copy =
        std::make_shared<TcpLinks>(board_, ranks_, fmt::format("{}.{}", lineage_, ++duplicates_));
    copy->job_failed = job_failed;
    copy->lifelines_ = lifelines_;
    for (int other = 0; other < size && lineage_.empty(); ++other) {
      if (peers_[other] && peers_[other]->socket) copy->lifelines_[other] = peers_[other];
    }
    return copy;
  }

  [[nodiscard]] std::vector<int> awaited() const override {
    std::vector<int> others = busy_;
    std::ranges::sort(others);
    return others;
  }

  [[nodiscard]] Carrier carrier() const override {
    const std::string name = "stepwell's TCP links";
    for (const std::shared_ptr<Peer>& peer : peers_) {
      const std::string own = peer && peer->socket ? own_address(peer->socket) : "";
      if (own.empty() || is_loopback(own)) continue;
      const std::vector<InterfaceAddress> all = interface_addresses();
      const auto used = std::ranges::find(all, own, &InterfaceAddress::address);
      if (used == all.end()) continue;
      return {fmt::format("{} on {}", name, used->interface),
              describe_faster_network(used->interface, all, "/sys/class")};
    }
    return {name};
  }

 private:
  struct Peer {
    Descriptor socket;
    std::deque<Bytes> sends;
    std::deque<MutableBytes> receives;
    std::optional<Instant> ended_at;

    [[nodiscard]] bool idle() const { return sends.empty() && receives.empty(); }
  };

  static std::string own_address(const Descriptor& socket) {
    sockaddr_storage storage{};
    auto* const address = reinterpret_cast<sockaddr*>(&storage);
    socklen_t length = sizeof storage;
    std::array<char, NI_MAXHOST> text{};
    if (getsockname(socket.get(), address, &length) == 0) {
      getnameinfo(address, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
    }
    return text.data();
  }

  Peer& busy_with(int other) {
    // What is left of that transfer would be taken for the next.
    if (given_up_) {
      throw Error(ErrorCode::kRankFailed,
                  "an earlier wait for the other ranks was given up, so they are out of step; "
                  "start the job again");
    }
    std::shared_ptr<Peer>& peer = peers_.at(static_cast<std::size_t>(other));
    if (!peer) peer = std::make_shared<Peer>();
    if (peer->idle()) busy_.push_back(other);
    return *peer;
  }

  // A link that is yet to be made cannot break, but the first one to that rank does.
  void check_alive(int other) {
    // Its last call may not have been handed over yet.
    constexpr Duration kGrace = std::chrono::seconds(1);
    const auto lifeline = lifelines_.find(other);
    if (lifeline == lifelines_.end()) return;
    pollfd socket{lifeline->second->socket.get(), POLLRDHUP, 0};
    if (::poll(&socket, 1, 0) <= 0) return;
    const Instant now = std::chrono::steady_clock::now();
    std::optional<Instant>& ended_at = peers_[other]->ended_at;
    if (!ended_at) ended_at = now;
    if (now - *ended_at < kGrace) return;
    throw make_error(ErrorCode::kRankFailed,
                     "rank {} ({}) has ended while rank {} waits for it; its output says why",
                     other, Invitation::decode(ranks_.addresses[other]).host, rank);
  }

  Descriptor call(int other, const Poll& poll) try {
    const auto while_calling = [&] {
      if (const Poll& own = ranks_.poll ? ranks_.poll : poll) own();
      check_alive(other);
    };
    return connect(board_.loop_, Invitation::decode(ranks_.addresses[other]),
                   wire::encode(Caller{ranks_.generation, rank, lineage_}), ranks_.connect_timeout,
                   while_calling)
        ->take_socket();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kTimeout || error.logged()) throw;
    throw make_error(ErrorCode::kRankFailed, "rank {} cannot reach rank {}: {}", rank, other,
                     error.what());
  }

  // Returns whether any byte has moved.
  bool advance() {
    bool moved = false;
    for (const int other : busy_) {
      Peer& peer = *peers_[other];
      if (!peer.socket) peer.socket = board_.calls_->take({ranks_.generation, other, lineage_});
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
  const std::string lineage_;
  int duplicates_ = 0;
  bool given_up_ = false;
  std::vector<std::shared_ptr<Peer>> peers_;              // by rank; the higher of two ranks calls
  std::map<int, std::shared_ptr<const Peer>> lifelines_;  // of the links that were duplicated
  std::vector<int> busy_;
};

Switchboard::Switchboard(EventLoop& loop, const Listener::Options& options)
    : loop_(loop),
      calls_(std::make_shared<Calls>()),
      listener_(loop, options,
                [calls = calls_](const auto& connection, const std::string& greeting) {
                  if (const auto caller = wire::decode<Caller>(greeting)) {
                    calls->add(*caller, connection->take_socket());
                  }
                }) {}

std::shared_ptr<Links> Switchboard::open(Ranks ranks) {
  return std::make_shared<TcpLinks>(*this, std::move(ranks), "");
}

}  // namespace stepwell
