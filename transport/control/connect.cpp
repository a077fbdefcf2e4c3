#include <algorithm>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>
#include <future>
#include <list>

#include "base/error.h"
#include "base/machine.h"
#include "base/text.h"
#include "transport/control/frame_decoder.h"
#include "transport/control/interfaces.h"
#include "transport/control/proof.h"
#include "transport/control/sockets.h"

namespace stepwell {
namespace {

using std::chrono::milliseconds;

// When the first address works, as it mostly does, the others are never called.
constexpr Duration kStagger = milliseconds(10);
constexpr Duration kFirstRetry = milliseconds(20);
constexpr Duration kLongestRetry = std::chrono::seconds(1);
constexpr Duration kAttemptTime = std::chrono::seconds(10);

SocketError open_towards(const Endpoint& target, Tcp::socket& socket, Tcp::endpoint& endpoint) {
  SocketError error;
  endpoint = {asio::ip::make_address(target.address, error), target.port};
  return error ? error : open_socket(socket, endpoint.protocol());
}

// Calls each address of an invitation again and again, until one admits us or time is up.
class Dialer : public std::enable_shared_from_this<Dialer> {
 public:
  Dialer(EventLoop::Impl& loop, Invitation invitation, std::string greeting, Duration timeout)
      : loop_(loop),
        invitation_(std::move(invitation)),
        greeting_(std::move(greeting)),
        timeout_(timeout),
        deadline_(loop.io) {}

  // Null if time ran out; `failure` then says why.
  std::future<std::shared_ptr<Connection>> result() { return result_.get_future(); }

  Error failure() const {
    std::vector<std::string> outcomes;
    outcomes.reserve(routes_.size());
    for (const Route& route : routes_) {
      outcomes.push_back(fmt::format("{}: {}", route.address, route.outcome));
    }
    return make_error(
        ErrorCode::kTimeout,
        "{} cannot reach {} on port {} within {} ({}); check that the rank there is "
        "running and that no firewall is in the way, or name the cluster's network in "
        "STEPWELL_INTERFACE",
        host_name(), invitation_.host, invitation_.port, format_duration(timeout_),
        join(outcomes, "; ", outcomes.size()));
  }

  void start() {
    std::vector<std::string> addresses = invitation_.addresses;
    if (invitation_.host == host_name()) std::ranges::stable_partition(addresses, is_loopback);
    Duration delay{0};
    for (std::string& address : addresses) {
      routes_.push_back({std::move(address), Tcp::socket(loop_.io), asio::steady_timer(loop_.io)});
      after(routes_.back(), delay, &Dialer::dial);
      delay += kStagger;
    }
    deadline_.expires_after(timeout_);
    deadline_.async_wait(
        [self = shared_from_this()](const SocketError&) { self->finish(nullptr); });
  }

 private:
  struct Route {
    std::string address;
    Tcp::socket socket;
    asio::steady_timer timer;
    Duration retry = kFirstRetry;
    std::string outcome = "no answer";
    std::uint64_t attempt = 0;  // handlers of an earlier one do nothing
    std::string hello{};
    std::string answer{};
    std::string proof{};
    char welcome = 0;
  };
  using Stage = void (Dialer::*)(Route&);

  auto then(Route& route, Stage stage) {
    return [self = shared_from_this(), &route, stage, attempt = route.attempt](
               const SocketError& error, std::size_t /*bytes*/ = 0) {
      if (self->finished_ || attempt != route.attempt) return;
      if (error == asio::error::eof || error == asio::error::connection_reset) {
        return self->try_again(route, "hung up, so it is busy or belongs to something else");
      }
      if (error) return self->try_again(route, error.message());
      (*self.*stage)(route);
    };
  }

  void after(Route& route, Duration delay, Stage stage) {
    route.timer.expires_after(delay);
    route.timer.async_wait(then(route, stage));
  }

  void hang_up(Route& route) {
    ++route.attempt;
    close_socket(route.socket);
    route.timer.cancel();
    if (chosen_ == &route) chosen_ = nullptr;
  }

  void try_again(Route& route, std::string outcome) {
    hang_up(route);
    route.outcome = std::move(outcome);
    after(route, route.retry, &Dialer::dial);
    route.retry = std::min(2 * route.retry, kLongestRetry);
  }

  void dial(Route& route) {
    Tcp::endpoint endpoint;
    const SocketError error =
        open_towards({route.address, invitation_.port}, route.socket, endpoint);
    if (error) return try_again(route, error.message());
    after(route, kAttemptTime, &Dialer::give_up_attempt);
    route.socket.async_connect(endpoint, then(route, &Dialer::say_hello));
  }

  // Once the proof is out, the listener may have admitted us, and must not hear of a second one.
  void give_up_attempt(Route& route) {
    if (chosen_ != &route) try_again(route, "no answer");
  }

  void say_hello(Route& route) {
    route.outcome = "accepted the connection but said nothing";
    route.hello = proof::make_hello(invitation_.secret);
    asio::async_write(route.socket, asio::buffer(route.hello), then(route, &Dialer::read_answer));
  }

  void read_answer(Route& route) {
    route.answer.resize(proof::kAnswerSize);
    asio::async_read(route.socket, asio::buffer(route.answer), then(route, &Dialer::prove));
  }

  void prove(Route& route) {
    if (!proof::check_answer(invitation_.secret, route.hello, route.answer)) {
      hang_up(route);
      route.outcome = "something else answers there";
      return;
    }
    if (chosen_ != nullptr) return try_again(route, "answered, but later than another address");
    chosen_ = &route;
    route.outcome = "answered, and then fell silent";
    route.proof = proof::make_proof(invitation_.secret, route.hello, route.answer) +
                  frame_header(greeting_.size()) + greeting_;
    asio::async_write(route.socket, asio::buffer(route.proof), then(route, &Dialer::read_welcome));
  }

  void read_welcome(Route& route) {
    asio::async_read(route.socket, asio::buffer(&route.welcome, 1), then(route, &Dialer::enter));
  }

  void enter(Route& route) { finish(make_connection(loop_, std::move(route.socket))); }

  void finish(std::shared_ptr<Connection> connection) {
    if (std::exchange(finished_, true)) return;
    for (Route& route : routes_) hang_up(route);
    deadline_.cancel();
    // Moved out, so that the caller's is the only reference to the connection.
    std::promise(std::move(result_)).set_value(std::move(connection));
  }

  EventLoop::Impl& loop_;
  const Invitation invitation_;
  const std::string greeting_;
  const Duration timeout_;
  asio::steady_timer deadline_;
  std::list<Route> routes_;
  Route* chosen_ = nullptr;
  bool finished_ = false;
  std::promise<std::shared_ptr<Connection>> result_;
};

class Probe : public std::enable_shared_from_this<Probe> {
 public:
  Probe(EventLoop::Impl& loop, std::function<void(bool)> done)
      : loop_(loop), deadline_(loop.io), done_(std::move(done)) {}

  void start(const std::vector<Endpoint>& targets, Duration timeout) {
    for (const Endpoint& target : targets) {
      Tcp::socket& socket = sockets_.emplace_back(loop_.io);
      Tcp::endpoint endpoint;
      if (open_towards(target, socket, endpoint)) continue;
      ++waiting_;
      socket.async_connect(endpoint, [self = shared_from_this()](const SocketError& error) {
        const bool answered = !error || error == asio::error::connection_refused;
        if (--self->waiting_ == 0 || answered) self->finish(answered);
      });
    }
    if (waiting_ == 0) return finish(false);
    deadline_.expires_after(timeout);
    deadline_.async_wait([self = shared_from_this()](const SocketError&) { self->finish(false); });
  }

 private:
  void finish(bool answered) {
    for (Tcp::socket& socket : sockets_) close_socket(socket);
    deadline_.cancel();
    const std::function<void(bool)> done = std::exchange(done_, nullptr);
    if (done && !loop_.stopped) done(answered);
  }

  EventLoop::Impl& loop_;
  asio::steady_timer deadline_;
  std::function<void(bool)> done_;
  std::list<Tcp::socket> sockets_;
  int waiting_ = 0;
};

}  // namespace

std::shared_ptr<Connection> connect(EventLoop& loop, const Invitation& invitation,
                                    const std::string& greeting, Duration timeout,
                                    const std::function<void()>& poll) {
  EventLoop::Impl& impl = loop.impl();
  STEPWELL_CHECK(!impl.io.get_executor().running_in_this_thread());
  STEPWELL_CHECK(greeting.size() <= kMaxFrameSize);
  const auto dialer = std::make_shared<Dialer>(impl, invitation, greeting, timeout);
  std::future<std::shared_ptr<Connection>> result = dialer->result();
  asio::post(impl.io, [dialer] { dialer->start(); });
  while (result.wait_for(milliseconds(10)) != std::future_status::ready) {
    if (poll) poll();
    if (impl.stopped) throw Error(ErrorCode::kInterrupted, "stopped while connecting");
  }
  std::shared_ptr<Connection> connection = result.get();
  if (!connection) throw dialer->failure();
  return connection;
}

void probe_hosts(EventLoop& loop, const std::vector<Endpoint>& endpoints, Duration timeout,
                 std::function<void(bool any_answered)> done) {
  loop.post([probe = std::make_shared<Probe>(loop.impl(), std::move(done)), endpoints, timeout] {
    probe->start(endpoints, timeout);
  });
}

}  // namespace stepwell
