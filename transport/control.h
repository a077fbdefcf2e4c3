#pragma once

#include <stepwell/text.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/descriptor.h"

// The control plane: framed messages over TCP between ranks that have proved a shared secret.
namespace stepwell {

inline constexpr std::size_t kMaxFrameSize = std::size_t{1} << 30U;

// One background thread, with all signals blocked, on which every handler and timer runs.
// Listeners and connections must be destroyed before their loop.
class EventLoop {
 public:
  // If a handler throws, the loop goes on, and calls `on_exception` inside the catch block.
  explicit EventLoop(std::function<void()> on_exception = {});
  ~EventLoop();

  // Both may be called from any thread.
  void post(std::function<void()> task);
  void every(Duration interval, std::function<void()> task);

  // Once this returns, no handler is running or will run. Not for the loop's own thread.
  void stop();

  struct Impl;
  [[nodiscard]] Impl& impl() const { return *impl_; }

 private:
  std::unique_ptr<Impl> impl_;
};

// An authenticated connection. Every method may be called from any thread, and none blocks.
class Connection {
 public:
  using OnFrame = std::function<void(std::string frame)>;
  using OnClose = std::function<void(const std::string& reason)>;

  virtual ~Connection() = default;

  // Frames arrive in order. `on_close` comes once, after the last frame that the peer sent, when
  // the peer closes or the connection breaks; not after our own `close`.
  virtual void start(OnFrame on_frame, OnClose on_close) = 0;

  virtual void send(std::string frame) = 0;

  // Sends what is queued, in such a way that the peer can read all of it, then closes.
  virtual void close() = 0;

  // Whether everything passed to `send` has reached the kernel.
  [[nodiscard]] virtual bool flushed() const = 0;

  // How long ago bytes last arrived, so that a long frame under way does not look like silence.
  [[nodiscard]] virtual Duration quiet_for() const = 0;

  // Whether the peer's kernel acknowledges what we send. It does for a frozen process, and does not
  // for a host that is down or cut off.
  [[nodiscard]] virtual bool host_answers() const = 0;

  [[nodiscard]] virtual std::string peer_address() const = 0;

  // In place of `start` and `send`: the socket, which does not block, for bytes without frames.
  [[nodiscard]] virtual Descriptor take_socket() = 0;
};

// How to reach a listener. It holds the secret, so it must never be logged or stored.
struct Invitation {
  std::string host;                    // for messages
  std::vector<std::string> addresses;  // numeric
  std::uint16_t port = 0;
  std::string secret;

  [[nodiscard]] std::string encode() const;
  [[nodiscard]] static Invitation decode(const std::string& text);
};

// Accepts connections on a free port, under a new random secret. One that does not prove the secret
// in time is dropped, and can neither use up memory or descriptors nor crowd out a real rank.
class Listener {
 public:
  enum class Scope { kLoopback, kAllInterfaces };

  // `greeting` is what the peer passed to `connect`.
  using OnConnection = std::function<void(std::shared_ptr<Connection>, std::string greeting)>;

  struct Options {
    Scope scope = Scope::kLoopback;
    int expected_peers = 0;                   // raises the limit on open files if need be
    std::optional<std::string> interfaces{};  // in place of STEPWELL_INTERFACE
    std::uint16_t port = 0;                   // in place of a free one
    std::string secret{};                     // in place of a new one
  };

  Listener(EventLoop& loop, const Options& options, OnConnection on_connection);
  Listener(EventLoop& loop, Scope scope, int expected_peers, OnConnection on_connection);
  ~Listener();

  [[nodiscard]] const Invitation& invitation() const;

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

// Tries the addresses side by side and keeps one where the listener proves the secret too; the
// listener hears of that one only. Blocks, so it is not for the loop's thread. Throws kTimeout with
// what each address answered. `poll` may throw to give up sooner.
[[nodiscard]] std::shared_ptr<Connection> connect(EventLoop& loop, const Invitation& invitation,
                                                  const std::string& greeting, Duration timeout,
                                                  const std::function<void()>& poll = {});

struct Endpoint {
  std::string address;
  std::uint16_t port = 0;
};

// Tells `done`, on the loop, whether any of the hosts accepts or refuses a connection in time.
void probe_hosts(EventLoop& loop, const std::vector<Endpoint>& endpoints, Duration timeout,
                 std::function<void(bool any_answered)> done);

}  // namespace stepwell
