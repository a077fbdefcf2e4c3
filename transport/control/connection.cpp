// The event loop, and the connections that run on it.
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include <cstdio>
#include <deque>

#include "base/env.h"
#include "base/error.h"
#include "base/quiet_thread.h"
#include "transport/control/frame_decoder.h"
#include "transport/control/sockets.h"

namespace stepwell {
namespace {

using std::chrono::milliseconds;
using SteadyClock = std::chrono::steady_clock;

// A closing connection gives up on a peer that takes no byte for this long.
constexpr Duration kLinger = std::chrono::seconds(5);
constexpr Duration kLingerCheck = milliseconds(2);

// So that one long frame does not hold up the other connections.
constexpr int kReadsInARow = 16;

std::string address_of_peer(const Tcp::socket& socket) {
  SocketError error;
  const asio::ip::address address = socket.remote_endpoint(error).address();
  return error ? "an unknown address" : address.to_string();
}

// Callers write to the socket themselves, so that a short frame is with the kernel when `send`
// returns, even if the process ends next. The loop reads, and writes what did not fit.
class Stream final : public Connection, public std::enable_shared_from_this<Stream> {
 public:
  Stream(EventLoop::Impl& loop, Tcp::socket socket)
      : loop_(loop),
        socket_(std::move(socket)),
        linger_timer_(loop.io),
        peer_(address_of_peer(socket_)),
        descriptor_(socket_.native_handle()) {
    const int on = 1;
    setsockopt(descriptor_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  }

  void start(OnFrame on_frame, OnClose on_close) override {
    asio::post(loop_.io, [self = shared_from_this(), on_frame = std::move(on_frame),
                          on_close = std::move(on_close)]() mutable {
      if (self->closed_by_us_) return;
      self->on_frame_ = std::move(on_frame);
      self->on_close_ = std::move(on_close);
      self->begin_reading();
    });
  }

  void send(std::string frame) override {
    if (frame.size() > kMaxFrameSize) {
      throw invalid("a control message of {} is over the limit of {}", format_bytes(frame.size()),
                    format_bytes(kMaxFrameSize));
    }
    const std::lock_guard lock(mutex_);
    if (closed_by_us_ || !writable_) return;
    const bool loop_is_writing = !queue_.empty();
    queue_.push_back({frame_header(frame.size()), std::move(frame)});
    if (!loop_is_writing && !write_queue()) {
      asio::post(loop_.io, [self = shared_from_this()] { self->write_when_ready(); });
    }
  }

  void close() override {
    const std::lock_guard lock(mutex_);
    if (closed_by_us_.exchange(true)) return;
    ++loop_.closing_connections;
    asio::post(loop_.io, [self = shared_from_this()] {
      self->on_frame_ = nullptr;
      self->on_close_ = nullptr;
      self->begin_reading();
      self->linger(self->undelivered(), SteadyClock::now());
    });
  }

  bool flushed() const override {
    const std::lock_guard lock(mutex_);
    return queue_.empty();
  }

  // By the kernel's account, so that a pause of this process is not taken for the peer's silence.
  Duration quiet_for() const override {
    const std::lock_guard lock(mutex_);
    if (descriptor_ < 0) return SteadyClock::now() - last_arrival_;
    if (bytes_queued(SIOCINQ) > 0) return Duration::zero();
    return milliseconds(tcp_state().tcpi_last_data_recv);
  }

  bool host_answers() const override {
    const std::lock_guard lock(mutex_);
    if (host_lost_ || descriptor_ < 0) return !host_lost_;
    const tcp_info state = tcp_state();
    const bool resent_in_vain =
        state.tcpi_retransmits > 0 && state.tcpi_last_ack_recv > state.tcpi_last_data_sent;
    // A frozen peer's window fills up. Its kernel answers each probe, which resets this count.
    return !resent_in_vain && state.tcpi_probes < 2;
  }

  std::string peer_address() const override { return peer_; }

  Descriptor take_socket() override {
    const std::lock_guard lock(mutex_);
    descriptor_ = -1;
    writable_ = false;
    return Descriptor(socket_.release());
  }

 private:
  struct Outgoing {
    std::string header;
    std::string content;
    std::size_t written = 0;
  };

  // These four need `mutex_`.
  tcp_info tcp_state() const {
    tcp_info state{};
    socklen_t size = sizeof state;
    getsockopt(descriptor_, IPPROTO_TCP, TCP_INFO, &state, &size);
    return state;
  }

  std::size_t bytes_queued(unsigned long which) const {
    int count = 0;
    return ioctl(descriptor_, which, &count) == 0 ? static_cast<std::size_t>(count) : 0;
  }

  void note_failure(int cause) {
    if (failure_ == 0) failure_ = cause;
    host_lost_ = host_lost_ || cause == ETIMEDOUT || cause == EHOSTUNREACH || cause == ENETUNREACH;
    writable_ = false;
    queue_.clear();
  }

  // False if the kernel has no room for the rest. A failed write does not end the connection: the
  // peer's last frames may still be waiting to be read.
  bool write_queue() {
    while (!queue_.empty()) {
      Outgoing& next = queue_.front();
      const std::size_t of_header = std::min(next.written, kFrameHeaderSize);
      const std::size_t of_content = next.written - of_header;
      std::array<iovec, 2> parts{
          {{next.header.data() + of_header, kFrameHeaderSize - of_header},
           {next.content.data() + of_content, next.content.size() - of_content}}};
      msghdr message{};
      message.msg_iov = parts.data();
      message.msg_iovlen = parts.size();
      const ssize_t count = sendmsg(descriptor_, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
      if (count >= 0) {
        next.written += static_cast<std::size_t>(count);
        if (next.written < kFrameHeaderSize + next.content.size()) return false;
        queue_.pop_front();
      } else if (errno == EAGAIN) {
        return false;
      } else if (errno != EINTR) {
        note_failure(errno);
      }
    }
    return true;
  }

  // The rest runs on the loop.
  void write_when_ready() {
    if (!socket_.is_open()) return;
    socket_.async_wait(Tcp::socket::wait_write, [self = shared_from_this()](const SocketError&) {
      const std::lock_guard lock(self->mutex_);
      if (!self->write_queue()) self->write_when_ready();
    });
  }

  void begin_reading() {
    if (!std::exchange(reading_, true)) read_when_ready();
  }

  void read_when_ready() {
    if (!socket_.is_open()) return;
    socket_.async_wait(Tcp::socket::wait_read, [self = shared_from_this()](const SocketError&) {
      self->read_some();
      self->read_when_ready();
    });
  }

  void read_some() {
    auto& buffer = loop_.read_buffer;
    for (int i = 0; i < kReadsInARow && socket_.is_open(); ++i) {
      const ssize_t count = recv(descriptor_, buffer.data(), buffer.size(), MSG_DONTWAIT);
      if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
      if (count <= 0) return end(describe_end(count < 0 ? errno : 0));
      deliver({buffer.data(), static_cast<std::size_t>(count)});
      if (static_cast<std::size_t>(count) < buffer.size()) return;
    }
  }

  std::string describe_end(int cause) {
    const std::lock_guard lock(mutex_);
    if (cause != 0) note_failure(cause);
    if (failure_ != 0 && failure_ != EPIPE) return errno_text(failure_);
    return decoder_.inside_frame() ? "the connection closed in the middle of a message"
                                   : "the connection closed";
  }

  bool listening() const { return !closed_by_us_ && !loop_.stopped; }

  void deliver(std::string_view input) {
    while (!input.empty() && listening()) {
      std::optional<std::string> frame;
      try {
        frame = decoder_.next(input);
      } catch (const std::exception&) {
        return end(current_error().what());
      }
      if (frame) loop_.call([&] { on_frame_(std::move(*frame)); });
    }
  }

  void end(const std::string& reason) {
    release_socket();
    on_frame_ = nullptr;
    const OnClose on_close = std::exchange(on_close_, nullptr);
    if (on_close && listening()) on_close(reason);
  }

  void release_socket() {
    const std::lock_guard lock(mutex_);
    if (descriptor_ < 0) return;
    last_arrival_ = SteadyClock::now() - milliseconds(tcp_state().tcpi_last_data_recv);
    // A child that is about to start a program may hold a copy, and keep the connection open.
    shutdown(descriptor_, SHUT_RDWR);
    close_socket(socket_);
    descriptor_ = -1;
    writable_ = false;
    queue_.clear();
  }

  // The bytes that the peer's kernel has not acknowledged, and still could.
  std::size_t undelivered() const {
    const std::lock_guard lock(mutex_);
    if (!writable_) return 0;
    std::size_t count = bytes_queued(SIOCOUTQ);
    for (const Outgoing& frame : queue_) {
      count += kFrameHeaderSize + frame.content.size() - frame.written;
    }
    return count;
  }

  // Closing a socket that still receives resets it, and drops what it has yet to deliver.
  void linger(std::size_t left_before, Instant last_progress) {
    const std::size_t left = undelivered();
    const Instant now = SteadyClock::now();
    if (left < left_before) last_progress = now;
    if (left == 0 || now - last_progress > kLinger || !host_answers()) {
      release_socket();
      --loop_.closing_connections;
      return;
    }
    // The end of the stream makes the peer answer now, rather than with a delayed acknowledgement.
    if (flushed()) shutdown(descriptor_, SHUT_WR);
    linger_timer_.expires_after(kLingerCheck);
    linger_timer_.async_wait([self = shared_from_this(), left, last_progress](const SocketError&) {
      self->linger(left, last_progress);
    });
  }

  EventLoop::Impl& loop_;
  Tcp::socket socket_;
  asio::steady_timer linger_timer_;
  const std::string peer_;
  FrameDecoder decoder_{kMaxFrameSize};
  OnFrame on_frame_;
  OnClose on_close_;
  bool reading_ = false;
  std::atomic<bool> closed_by_us_ = false;

  mutable std::mutex mutex_;  // for all below
  int descriptor_;            // changed only on the loop
  std::deque<Outgoing> queue_;
  bool writable_ = true;
  bool host_lost_ = false;
  int failure_ = 0;
  Instant last_arrival_;  // once the socket is gone
};

struct Repeater {
  EventLoop::Impl& loop;
  asio::steady_timer timer;
  Duration interval;
  std::function<void()> task;
};

void repeat(const std::shared_ptr<Repeater>& repeater) {
  repeater->timer.expires_after(repeater->interval);
  repeater->timer.async_wait([repeater](const SocketError& error) {
    if (error || repeater->loop.stopped) return;
    repeater->loop.call(repeater->task);
    repeat(repeater);
  });
}

}  // namespace

std::shared_ptr<Connection> make_connection(EventLoop::Impl& loop, Tcp::socket socket) {
  // The stream outlives the result for as long as it has something left to deliver.
  auto stream = std::make_shared<Stream>(loop, std::move(socket));
  Connection* const connection = stream.get();
  return {connection, [stream](Connection*) mutable { std::exchange(stream, {})->close(); }};
}

void EventLoop::Impl::report_exception() const noexcept {
  try {
    if (on_exception) return on_exception();
    Logger().write(LogLevel::kError, current_error().what());
  } catch (...) {
    // With no memory even for that, the job's deadlines are what is left.
    (void)std::fputs("stepwell: the control thread cannot report a failure\n", stderr);
  }
}

EventLoop::EventLoop(std::function<void()> on_exception) : impl_(std::make_unique<Impl>()) {
  impl_->on_exception = std::move(on_exception);
  impl_->thread = start_quiet_thread([&loop = *impl_] {
    pthread_setname_np(pthread_self(), "stepwell-ctl");
    while (!loop.io.stopped()) loop.call([&] { loop.io.run(); });
  });
}

EventLoop::~EventLoop() { stop(); }

void EventLoop::post(std::function<void()> task) {
  if (impl_->stopped) return;
  asio::post(impl_->io, [&loop = *impl_, task = std::move(task)] {
    if (!loop.stopped) task();
  });
}

void EventLoop::every(Duration interval, std::function<void()> task) {
  repeat(std::make_shared<Repeater>(
      Repeater{*impl_, asio::steady_timer(impl_->io), interval, std::move(task)}));
}

void EventLoop::stop() {
  Impl& loop = *impl_;
  STEPWELL_CHECK(!loop.io.get_executor().running_in_this_thread());
  const std::lock_guard lock(loop.stop_mutex);
  if (loop.thread.joinable()) {
    asio::post(loop.io, [&loop] {
      loop.stopped = true;
      loop.io.stop();
    });
    loop.thread.join();
    loop.io.restart();
  }
  // Dropping a task that will never run may close a connection that it held.
  loop.io.poll();
  while (loop.closing_connections > 0) loop.io.run_one();
}

}  // namespace stepwell
