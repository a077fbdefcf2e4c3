#pragma once

// Asio is slow to compile, so only the sources in this folder include this header.
#include <array>
#include <atomic>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <mutex>
#include <thread>
#include <utility>

#include "base/bytes.h"
#include "transport/control.h"

namespace stepwell {

namespace asio = boost::asio;
using Tcp = asio::ip::tcp;
using SocketError = boost::system::error_code;

struct EventLoop::Impl {
  // Once set, none of the user's handlers runs, though closing connections still finish.
  std::atomic<bool> stopped = false;
  std::atomic<int> closing_connections = 0;

  // One for all connections, of which there may be thousands.
  std::array<char, 64 * kKiB> read_buffer{};

  asio::io_context io{1};
  asio::executor_work_guard<asio::io_context::executor_type> keep_running{io.get_executor()};
  std::mutex stop_mutex;
  std::thread thread;

  std::function<void()> on_exception;

  // Calls one of the user's handlers, so that what should follow it still does if it throws.
  template <typename Handler>
  void call(const Handler& handler) noexcept {
    try {
      handler();
    } catch (...) {
      report_exception();
    }
  }
  void report_exception() const noexcept;
};

// A forked child that kept a copy of the socket would hide this process's death from its peer.
void keep_from_children(int descriptor);

// Asio's own sockets would be inherited by the programs that a rank starts.
template <typename Socket>
[[nodiscard]] SocketError open_socket(Socket& socket, const Tcp& protocol) {
  const int descriptor = ::socket(protocol.family(), SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (descriptor < 0) return {errno, boost::system::system_category()};
  keep_from_children(descriptor);
  SocketError error;
  socket.assign(protocol, descriptor, error);
  if (error) ::close(descriptor);
  return error;
}

template <typename Socket>
void close_socket(Socket& socket) {
  SocketError ignored;
  socket.close(ignored);
}

// Takes over a socket whose peer has proved the secret. Letting go of the result closes it.
[[nodiscard]] std::shared_ptr<Connection> make_connection(EventLoop::Impl& loop,
                                                          Tcp::socket socket);

}  // namespace stepwell
