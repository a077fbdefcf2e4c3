#include "worker/memory/calls.h"

#include <cstring>

#include "base/error.h"
#include "base/machine.h"

namespace stepwell::memory {
namespace {

constexpr Duration kLeastPatience = std::chrono::seconds(5);
constexpr std::size_t kChunkBytes = kMiB;
constexpr std::size_t kChunksInFlight = 8;

// Keeps several requests under way, so that neither end waits for the other.
template <typename Send, typename Receive>
void in_chunks(std::size_t size, Send send, Receive receive) {
  for (std::size_t sent = 0, received = 0; received < size; received += kChunkBytes) {
    for (; sent < std::min(size, received + (kChunksInFlight * kChunkBytes)); sent += kChunkBytes) {
      send(sent, std::min(kChunkBytes, size - sent));
    }
    receive(received, std::min(kChunkBytes, size - received));
  }
}

}  // namespace

Calls::Calls(const Invitation& launch, Env env, const Timeouts& timeouts)
    : env_(std::move(env)),
      patience_(std::max(timeouts.rank, kLeastPatience)),
      launch_patience_(std::max(timeouts.save, kLaunchSilence)),
      launch_(loop_, launch, launch_greeting(kRankService), "`stepwell launch`", patience_) {}

std::string Calls::reply_of(Requester& caller, Duration limit) const {
  return caller.receive(limit, [&] { env_.clock->sleep({}); });
}

std::string Calls::ask_launch(const ToLaunch& request) {
  const std::lock_guard lock(mutex_);
  launch_.send(wire::encode(request));
  return reply_of(launch_, launch_patience_);
}

Requester& Calls::caller_of(const KeeperInfo& keeper) {
  return keepers_
      .try_emplace(keeper.id, loop_, Invitation::decode(keeper.invitation), "",
                   "the keeper of snapshots on " + keeper.host, patience_,
                   [&] { env_.clock->sleep({}); })
      .first->second;
}

Descriptor Calls::create(const KeeperInfo& keeper, BufferName name, std::uint64_t size) {
  const std::lock_guard lock(mutex_);
  Requester& caller = caller_of(keeper);
  caller.send(wire::encode<ToKeeper>(to_keeper::Open{name, size}));
  return open_buffer(reply_of(caller, patience_));
}

void Calls::write(const KeeperInfo& keeper, BufferName name, std::uint64_t offset, Bytes bytes) {
  const std::lock_guard lock(mutex_);
  Requester& caller = caller_of(keeper);
  in_chunks(
      bytes.size(),
      [&](std::size_t at, std::size_t size) {
        caller.send(wire::encode<ToKeeper>(
            to_keeper::Write{name, offset + at, std::string(text_of(bytes.subspan(at, size)))}));
      },
      [&](std::size_t /*at*/, std::size_t /*size*/) { reply_of(caller, patience_); });
}

void Calls::read(const KeeperInfo& keeper, BufferName name, std::uint64_t offset,
                 MutableBytes out) {
  std::unique_lock lock(mutex_);
  Requester& caller = caller_of(keeper);
  if (keeper.host == host_name()) {
    if (!opened_.contains(name)) {
      caller.send(wire::encode<ToKeeper>(to_keeper::Open{name}));
      opened_.emplace(name, std::make_shared<Descriptor>(open_buffer(reply_of(caller, patience_))));
    }
    const std::shared_ptr<Descriptor> buffer = opened_.at(name);
    lock.unlock();
    return read_buffer(*buffer, offset, out);
  }
  in_chunks(
      out.size(),
      [&](std::size_t at, std::size_t size) {
        caller.send(wire::encode<ToKeeper>(to_keeper::Read{name, offset + at, size}));
      },
      [&](std::size_t at, std::size_t size) {
        const std::string bytes = reply_of(caller, patience_);
        // After a failure, replies to earlier requests may still come.
        if (bytes.size() != size) throw Error(ErrorCode::kFailed, "a keeper's reply is cut short");
        std::memcpy(&out[at], bytes.data(), size);
      });
}

void Calls::hang_up() {
  const std::lock_guard lock(mutex_);
  keepers_.clear();
  opened_.clear();
}

}  // namespace stepwell::memory
