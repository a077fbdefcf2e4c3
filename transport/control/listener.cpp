#include <sys/resource.h>

#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>
#include <list>

#include "base/error.h"
#include "base/machine.h"
#include "transport/control/frame_decoder.h"
#include "transport/control/interfaces.h"
#include "transport/control/proof.h"
#include "transport/control/sockets.h"

namespace stepwell {
namespace {

// A real rank that misses one of these limits is dropped too, and calls again.
constexpr Duration kHelloTime = std::chrono::seconds(3);
constexpr Duration kProofTime = std::chrono::seconds(60);
constexpr std::size_t kMaxStrangers = 64;

constexpr int kAcceptsInARow = 16;
constexpr Duration kAcceptRetry = std::chrono::milliseconds(20);
constexpr int kPortAttempts = 32;

// For the program's own files, the store's connections and MPI's.
constexpr rlim_t kSpareDescriptors = 1024;

void allow_descriptors(int peers) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  const auto needed = static_cast<rlim_t>(peers);
  if (limit.rlim_max < needed + kMaxStrangers) {
    throw invalid(
        "rank 0 needs a connection for each of {} ranks, but {} allows {} open files; raise the "
        "hard limit (ulimit -Hn)",
        peers, host_name(), limit.rlim_max);
  }
  const rlim_t wanted = std::min(limit.rlim_max, (3 * needed) + kSpareDescriptors);
  if (limit.rlim_cur >= wanted) return;
  limit.rlim_cur = wanted;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// A connection that has not proved the secret yet.
struct Caller {
  using Queue = std::list<std::shared_ptr<Caller>>;

  explicit Caller(asio::io_context& io) : socket(io), deadline(io) {}

  Tcp::socket socket;
  asio::steady_timer deadline;
  Queue* queue = nullptr;  // null once it is dropped or admitted
  Queue::iterator place;
  std::string hello = std::string(proof::kHelloSize, '\0');
  std::string answer;
  std::string proof = std::string(proof::kTagSize + kFrameHeaderSize, '\0');
  std::string greeting;
};
using CallerPtr = std::shared_ptr<Caller>;

}  // namespace

class Listener::Impl : public std::enable_shared_from_this<Impl> {
 public:
  Impl(EventLoop::Impl& loop, const Options& options, OnConnection on_connection)
      : loop_(loop),
        max_invited_((2 * static_cast<std::size_t>(options.expected_peers)) + kMaxStrangers),
        on_connection_(std::move(on_connection)) {
    invitation_.host = host_name();
    invitation_.secret = options.secret.empty() ? proof::new_secret() : options.secret;
    const std::vector<std::string> addresses =
        options.scope == Scope::kLoopback
            ? std::vector<std::string>{"127.0.0.1"}
            : advertised_addresses(interface_addresses(),
                                   options.interfaces.value_or(
                                       environment_variable("STEPWELL_INTERFACE").value_or("")));
    SocketError error = listen_on(addresses, options.port);
    if (doors_.empty() && options.port != 0) {
      throw make_error(ErrorCode::kFailed,
                       "cannot listen for the other ranks on port {} of {}: {}; give each job a "
                       "MASTER_PORT that is free, and only one process rank 0",
                       options.port, invitation_.host, error.message());
    }
    for (int i = 1; i < kPortAttempts && error == asio::error::address_in_use; ++i) {
      error = listen_on(addresses, 0);
    }
    if (doors_.empty()) {
      throw make_error(ErrorCode::kFailed,
                       "cannot listen for the other ranks on {}: {}; check that its network "
                       "interfaces, loopback included, are up",
                       invitation_.host, error ? error.message() : "it has no address");
    }
  }

  void start() {
    asio::post(loop_.io, [self = shared_from_this()] {
      for (Door& door : self->doors_) self->accept_when_ready(door);
    });
  }

  void close() {
    const std::lock_guard lock(callback_mutex_);
    closed_ = true;
    asio::post(loop_.io, [self = shared_from_this()] {
      self->on_connection_ = nullptr;
      for (Door& door : self->doors_) close_socket(door.acceptor);
      while (!self->strangers_.empty()) drop_oldest(self->strangers_);
      while (!self->invited_.empty()) drop_oldest(self->invited_);
    });
  }

  const Invitation& invitation() const { return invitation_; }

 private:
  struct Door {
    Tcp protocol;
    Tcp::acceptor acceptor;
    asio::steady_timer pause;
  };

  // One port on all addresses. An address that cannot be bound, such as an IPv6 one that is still
  // being set up, is left out.
  SocketError listen_on(const std::vector<std::string>& addresses, std::uint16_t port) {
    doors_.clear();
    invitation_.addresses.clear();
    invitation_.port = port;
    SocketError error;
    for (const std::string& address : addresses) {
      const Tcp::endpoint endpoint(asio::ip::make_address(address), invitation_.port);
      Tcp::acceptor acceptor(loop_.io);
      error = open_socket(acceptor, endpoint.protocol());
      // The connections of the job before may still be closing.
      if (!error && port != 0) {
        error = acceptor.set_option(Tcp::acceptor::reuse_address(true), error);
      }
      if (!error) error = acceptor.bind(endpoint, error);
      if (!error) error = acceptor.listen(std::numeric_limits<int>::max(), error);
      if (error == asio::error::address_in_use) {
        doors_.clear();
        return error;
      }
      if (error) continue;
      invitation_.port = acceptor.local_endpoint().port();
      invitation_.addresses.push_back(address);
      doors_.push_back({endpoint.protocol(), std::move(acceptor), asio::steady_timer(loop_.io)});
    }
    return error;
  }

  void accept_when_ready(Door& door) {
    if (closed_ || loop_.stopped) return;
    door.acceptor.async_wait(Tcp::acceptor::wait_read,
                             [self = shared_from_this(), &door](const SocketError&) {
                               if (door.acceptor.is_open()) self->accept_some(door);
                             });
  }

  void accept_some(Door& door) {
    for (int i = 0; i < kAcceptsInARow; ++i) {
      const int descriptor =
          accept4(door.acceptor.native_handle(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
      if (descriptor >= 0) {
        keep_from_children(descriptor);
        meet(door.protocol, descriptor);
      } else if (errno == EAGAIN) {
        break;
      } else if (errno != ECONNABORTED) {
        return pause(door);
      }
    }
    accept_when_ready(door);
  }

  // Most likely the process is out of descriptors. The caller stays in the kernel's backlog.
  void pause(Door& door) {
    door.pause.expires_after(kAcceptRetry);
    door.pause.async_wait([self = shared_from_this(), &door](const SocketError&) {
      if (!self->strangers_.empty()) drop_oldest(self->strangers_);
      self->accept_when_ready(door);
    });
  }

  static void leave_queue(Caller& caller) {
    caller.deadline.cancel();
    if (Caller::Queue* queue = std::exchange(caller.queue, nullptr)) queue->erase(caller.place);
  }

  static void drop(const CallerPtr& caller) {
    close_socket(caller->socket);
    leave_queue(*caller);
  }

  static void drop_oldest(const Caller::Queue& queue) { drop(CallerPtr(queue.front())); }

  void enqueue(const CallerPtr& caller, Caller::Queue& queue, std::size_t limit, Duration time) {
    leave_queue(*caller);
    if (queue.size() >= limit) drop_oldest(queue);
    caller->queue = &queue;
    caller->place = queue.insert(queue.end(), caller);
    caller->deadline.expires_after(time);
    caller->deadline.async_wait([self = shared_from_this(), caller, &queue](const SocketError&) {
      if (caller->queue == &queue) drop(caller);
    });
  }

  // A handler that goes on with `stage` if the caller is still there.
  auto then(const CallerPtr& caller, void (Impl::*stage)(const CallerPtr&)) {
    return [self = shared_from_this(), caller, stage](const SocketError& error, std::size_t) {
      if (error || caller->queue == nullptr) return drop(caller);
      (*self.*stage)(caller);
    };
  }

  void meet(const Tcp& protocol, int descriptor) {
    const auto caller = std::make_shared<Caller>(loop_.io);
    SocketError error;
    error = caller->socket.assign(protocol, descriptor, error);
    if (error) {
      ::close(descriptor);
      return;
    }
    enqueue(caller, strangers_, kMaxStrangers, kHelloTime);
    asio::async_read(caller->socket, asio::buffer(caller->hello), then(caller, &Impl::answer));
  }

  void answer(const CallerPtr& caller) {
    if (!proof::check_hello(invitation_.secret, caller->hello)) return drop(caller);
    enqueue(caller, invited_, max_invited_, kProofTime);
    caller->answer = proof::make_answer(invitation_.secret, caller->hello);
    asio::async_write(caller->socket, asio::buffer(caller->answer),
                      then(caller, &Impl::read_proof));
  }

  void read_proof(const CallerPtr& caller) {
    asio::async_read(caller->socket, asio::buffer(caller->proof),
                     then(caller, &Impl::read_greeting));
  }

  void read_greeting(const CallerPtr& caller) {
    const std::string_view received = caller->proof;
    const std::size_t length = frame_length(received.substr(proof::kTagSize));
    if (!proof::check_proof(invitation_.secret, caller->hello, caller->answer,
                            received.substr(0, proof::kTagSize)) ||
        length > kMaxFrameSize) {
      return drop(caller);
    }
    asio::async_read(caller->socket, asio::dynamic_buffer(caller->greeting),
                     asio::transfer_exactly(length), then(caller, &Impl::admit));
  }

  void admit(const CallerPtr& caller) {
    const std::lock_guard lock(callback_mutex_);
    if (closed_ || loop_.stopped) return drop(caller);
    SocketError error;
    asio::write(caller->socket, asio::buffer(proof::kWelcome), error);
    if (error) return drop(caller);
    leave_queue(*caller);
    loop_.call([&] {
      on_connection_(make_connection(loop_, std::move(caller->socket)),
                     std::move(caller->greeting));
    });
  }

  EventLoop::Impl& loop_;
  const std::size_t max_invited_;
  Invitation invitation_;
  std::list<Door> doors_;

  // Oldest first. A valid hello moves a caller to `invited_`, where strangers cannot push it out.
  Caller::Queue strangers_;
  Caller::Queue invited_;

  // Recursive, since the callback may destroy the listener.
  std::recursive_mutex callback_mutex_;
  OnConnection on_connection_;
  std::atomic<bool> closed_ = false;
};

Listener::Listener(EventLoop& loop, const Options& options, OnConnection on_connection) {
  STEPWELL_CHECK(options.expected_peers >= 0);
  allow_descriptors(options.expected_peers);
  impl_ = std::make_shared<Impl>(loop.impl(), options, std::move(on_connection));
  impl_->start();
}

Listener::Listener(EventLoop& loop, Scope scope, int expected_peers, OnConnection on_connection)
    : Listener(loop, {scope, expected_peers}, std::move(on_connection)) {}

Listener::~Listener() { impl_->close(); }

const Invitation& Listener::invitation() const { return impl_->invitation(); }

}  // namespace stepwell
