#include "worker/control/relay.h"

#include <condition_variable>
#include <cstring>
#include <deque>

#include "base/error.h"
#include "base/overloaded.h"
#include "coordinator/wire_types.h"

namespace stepwell {
namespace relay {

constexpr std::uint64_t kChunkSize = 8 * kMiB;

// A call is one request and its Reply. During a Write, the server Pulls the data as its store
// asks for it, and each Pull gets a Reply too.
struct Size {
  std::string key;
};
struct Read {
  std::string key;
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
};
struct Write {
  std::string key;
  std::uint64_t size = 0;
};
struct Remove {
  std::vector<std::string> keys;
};
struct Pull {
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
};
struct Reply {
  std::string data;
  std::optional<std::uint64_t> size;
  std::optional<Problem> problem;
};
STEPWELL_WIRE_FIELDS(Size, it.key)
STEPWELL_WIRE_FIELDS(Read, it.key, it.offset, it.length)
STEPWELL_WIRE_FIELDS(Write, it.key, it.size)
STEPWELL_WIRE_FIELDS(Remove, it.keys)
STEPWELL_WIRE_FIELDS(Pull, it.offset, it.length)
STEPWELL_WIRE_FIELDS(Reply, it.data, it.size, it.problem)

using Frame = std::variant<Size, Read, Write, Remove, Pull, Reply>;

}  // namespace relay

// Blocking sends and receives on a connection.
class RelayChannel : public std::enable_shared_from_this<RelayChannel> {
 public:
  explicit RelayChannel(std::shared_ptr<Connection> connection)
      : connection_(std::move(connection)) {}

  // `on_request` gets the frames that start a call; `receive` gets the rest.
  void start(std::function<void(relay::Frame)> on_request) {
    connection_->start(
        [weak = weak_from_this(), on_request = std::move(on_request)](const std::string& bytes) {
          if (const auto self = weak.lock()) self->take(bytes, on_request);
        },
        [weak = weak_from_this()](const std::string& /*reason*/) {
          if (const auto self = weak.lock()) self->close();
        });
  }

  void send(const relay::Frame& frame) {
    std::string bytes = wire::encode(frame);
    const std::lock_guard lock(mutex_);
    if (connection_) connection_->send(std::move(bytes));
  }

  relay::Frame receive() {
    std::unique_lock lock(mutex_);
    arrived_.wait(lock, [&] { return !frames_.empty() || !connection_; });
    if (!connection_) throw Error(ErrorCode::kStorage, "the relay through another rank is closed");
    relay::Frame frame = std::move(frames_.front());
    frames_.pop_front();
    return frame;
  }

  void close() {
    const std::lock_guard lock(mutex_);
    if (connection_) std::exchange(connection_, nullptr)->close();
    arrived_.notify_all();
  }

  std::mutex call_mutex;  // one exchange at a time

 private:
  void take(const std::string& bytes, const std::function<void(relay::Frame)>& on_request) {
    auto frame = wire::decode<relay::Frame>(bytes);
    if (!frame) {
      close();
    } else if (on_request && !std::holds_alternative<relay::Reply>(*frame)) {
      on_request(std::move(*frame));
    } else {
      const std::lock_guard lock(mutex_);
      frames_.push_back(std::move(*frame));
      arrived_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::shared_ptr<Connection> connection_;
  std::deque<relay::Frame> frames_;
};

namespace {

using namespace relay;

Reply read_range(const ByteSource& source, std::uint64_t offset, std::uint64_t length) {
  if (length > kChunkSize || offset > source.size() || length > source.size() - offset) {
    throw Error(ErrorCode::kNotFound, "a relayed file is shorter than it was");
  }
  Reply reply{.data = std::string(length, '\0')};
  source.read_at(offset, std::as_writable_bytes(std::span(reply.data)));
  return reply;
}

template <typename Work>
Reply reply_with(Work work) {
  try {
    return work();
  } catch (...) {
    const Error error = current_error();
    return {.problem = Problem{error.code(), error.what()}};
  }
}

// `source` answers the Pulls of a Write.
Reply call(RelayChannel& channel, const Frame& request, const ByteSource* source = nullptr) {
  const std::lock_guard lock(channel.call_mutex);
  channel.send(request);
  Frame frame = channel.receive();
  while (source != nullptr && std::holds_alternative<Pull>(frame)) {
    const Pull pull = std::get<Pull>(frame);
    channel.send(reply_with([&] { return read_range(*source, pull.offset, pull.length); }));
    frame = channel.receive();
  }
  Reply reply = std::get<Reply>(std::move(frame));
  if (reply.problem) throw Error(reply.problem->code, reply.problem->message);
  return reply;
}

// Bytes on the other side of a channel: a stored object by its key, or with no key the data of the
// Write being served.
class RemoteSource final : public ByteSource {
 public:
  RemoteSource(std::shared_ptr<RelayChannel> channel, std::string key, std::uint64_t size)
      : channel_(std::move(channel)), key_(std::move(key)), size_(size) {}

  [[nodiscard]] std::uint64_t size() const override { return size_; }
  [[nodiscard]] std::uint64_t preferred_read_size() const override { return kChunkSize; }

  void read_at(std::uint64_t offset, MutableBytes out) const override {
    for (std::uint64_t done = 0; done < out.size(); done += kChunkSize) {
      const std::uint64_t length = std::min<std::uint64_t>(kChunkSize, out.size() - done);
      const Reply reply = call(*channel_, key_.empty() ? Frame(Pull{offset + done, length})
                                                       : Frame(Read{key_, offset + done, length}));
      if (reply.data.size() != length) throw Error(ErrorCode::kStorage, "a relayed read was cut");
      std::memcpy(out.data() + done, reply.data.data(), length);
    }
  }

 private:
  std::shared_ptr<RelayChannel> channel_;
  std::string key_;
  std::uint64_t size_;
};

class RelayStore final : public Store {
 public:
  RelayStore(std::shared_ptr<RelayChannel> channel, std::string url)
      : channel_(std::move(channel)), url_(std::move(url)) {}

  [[nodiscard]] std::string url(std::string_view key) const override {
    return key.empty() ? url_ : fmt::format("{}/{}", url_, key);
  }
  [[nodiscard]] bool is_local() const override { return false; }

  void write(std::string_view key, const ByteSource& source) override {
    call(*channel_, Write{std::string(key), source.size()}, &source);
  }

  std::optional<std::uint64_t> size(std::string_view key) override {
    return call(*channel_, Size{std::string(key)}).size;
  }

  std::unique_ptr<ByteSource> open(std::string_view key) override {
    const auto length = size(key);
    return length ? std::make_unique<RemoteSource>(channel_, std::string(key), *length) : nullptr;
  }

  std::optional<std::string> read(std::string_view key, std::uint64_t limit) override {
    return read_whole(*this, key, limit);
  }

  void remove(const std::vector<std::string>& keys) override { call(*channel_, Remove{keys}); }

  // A relayed rank is never the writer, so it has no use for the rest.
  Created create(std::string_view /*key*/, std::string_view /*content*/) override { refuse(); }
  void put(std::string_view /*key*/, std::string_view /*content*/) override { refuse(); }
  std::vector<ListItem> list(std::string_view /*folder*/, const ListOptions& /*how*/) override {
    refuse();
  }
  void tidy(std::string_view /*folder*/) override { refuse(); }
  void sync(std::string_view /*folder*/) override { refuse(); }

 private:
  [[noreturn]] static void refuse() {
    throw Error(ErrorCode::kFailed, "a relayed rank can only write shards and read checkpoints");
  }

  std::shared_ptr<RelayChannel> channel_;
  std::string url_;
};

Reply answer(const std::shared_ptr<RelayChannel>& channel, Store& store, const Frame& request) {
  const Overloaded serve{
      [&](const Size& size) { return Reply{.size = store.size(size.key)}; },
      [&](const Read& read) {
        const auto source = store.open(read.key);
        if (!source) throw make_error(ErrorCode::kNotFound, "{} is gone", store.url(read.key));
        return read_range(*source, read.offset, read.length);
      },
      [&](const Write& write) {
        store.write(write.key, RemoteSource(channel, "", write.size));
        return Reply{};
      },
      [&](const Remove& remove) {
        store.remove(remove.keys);
        return Reply{};
      },
      [](const auto& /*other*/) -> Reply { throw Error(ErrorCode::kFailed, "not a request"); }};
  return reply_with([&] { return std::visit(serve, request); });
}

}  // namespace

Relays::~Relays() { close(); }

void Relays::close() {
  const std::lock_guard lock(mutex_);
  for (const auto& channel : channels_) channel->close();
}

void Relays::serve(const std::shared_ptr<Connection>& connection, std::shared_ptr<Store> store,
                   bool forwards) {
  const std::lock_guard lock(mutex_);
  auto& server = forwards ? own_servers_.emplace_back() : servers_[served_++ % servers_.size()];
  if (!server) server = std::make_unique<TaskThread>();
  const auto& channel = channels_.emplace_back(std::make_shared<RelayChannel>(connection));
  channel->start([thread = server.get(), weak = std::weak_ptr(channel),
                  store = std::move(store)](Frame request) {
    thread->post([channel = weak.lock(), store, request = std::move(request)] {
      channel->send(answer(channel, *store, request));
    });
  });
}

std::shared_ptr<Store> Relays::use(const std::shared_ptr<Connection>& connection, std::string url) {
  const std::lock_guard lock(mutex_);
  const auto& channel = channels_.emplace_back(std::make_shared<RelayChannel>(connection));
  channel->start(nullptr);
  return std::make_shared<RelayStore>(channel, std::move(url));
}

}  // namespace stepwell
