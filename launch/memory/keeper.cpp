#include "launch/memory/keeper.h"

#include <sys/stat.h>

#include <algorithm>
#include <csignal>
#include <list>

#include "base/error.h"
#include "base/logger.h"
#include "base/machine.h"
#include "base/overloaded.h"
#include "transport/launch_calls.h"
#include "worker/memory/buffer.h"
#include "worker/memory/messages.h"

namespace stepwell::launch {
namespace {

constexpr Duration kKeeperPulse = std::chrono::milliseconds(250);

// All but the constructor runs on the loop.
class Keeper {
 public:
  Keeper(const Invitation& launch, const std::string& id)
      : listener_(
            loop_,
            is_for_one_host(launch) ? Listener::Scope::kLoopback : Listener::Scope::kAllInterfaces,
            256, [this](const auto& rank, const auto& /*greeting*/) { admit(rank); }),
        launch_(
            connect(loop_, launch, launch_greeting(memory::kKeeperService, id), kLaunchSilence)) {
    launch_->start([this](const std::string& frame) { obey(frame); },
                   [](const std::string& /*reason*/) { std::_Exit(0); });
    loop_.post([this] { pulse(); });
    loop_.every(kKeeperPulse, [this] { pulse(); });
  }

 private:
  static bool is_for_one_host(const Invitation& launch) {
    return std::ranges::all_of(launch.addresses, [](const std::string& address) {
      return address.starts_with("127.") || address == "::1";
    });
  }

  void pulse() {
    // Counted in pulses, so that a suspended job keeps its snapshots.
    silence_ += kKeeperPulse;
    if (silence_ > kLaunchSilence) std::_Exit(1);
    memory::KeeperInfo info{.host = host_name(),
                            .invitation = listener_.invitation().encode(),
                            .bytes_available = memory::available_memory()};
    for (const auto& [name, buffer] : buffers_) {
      struct stat status{};
      fstat(buffer.get(), &status);
      info.bytes_held += 512 * static_cast<std::uint64_t>(status.st_blocks);
    }
    launch_->send(wire::encode(info));
  }

  void obey(const std::string& frame) {
    silence_ = {};
    const auto wanted = wire::decode<memory::Wanted>(frame);
    if (!wanted) {
      Logger().error("{}", frame.substr(0, frame.size() - 1));
      std::_Exit(1);
    }
    std::erase_if(buffers_, [&](const auto& buffer) {
      const memory::Slot& slot = buffer.first.slot;
      return slot.session <= wanted->newest_session && std::ranges::count(wanted->slots, slot) == 0;
    });
  }

  void admit(const std::shared_ptr<Connection>& rank) {
    const auto place = ranks_.insert(ranks_.end(), rank);
    rank->start(
        [this, place](const std::string& frame) {
          reply_with(**place, [&] { return serve(wire::decode<memory::ToKeeper>(frame).value()); });
        },
        [this, place](const std::string& /*reason*/) { ranks_.erase(place); });
  }

  std::string serve(const memory::ToKeeper& request) {
    namespace asked = memory::to_keeper;
    const Overloaded handle{[&](const asked::Open& open) {
                              if (open.size)
                                buffers_[open.buffer] = memory::make_buffer(*open.size);
                              return memory::ticket_for(held(open.buffer));
                            },
                            [&](const asked::Write& write) {
                              if (!buffers_.contains(write.buffer))
                                buffers_[write.buffer] = memory::make_buffer(0);
                              memory::write_buffer(held(write.buffer), write.offset, write.bytes);
                              return std::string();
                            },
                            [&](const asked::Read& read) {
                              std::string bytes(read.size, '\0');
                              memory::read_buffer(held(read.buffer), read.offset,
                                                  std::as_writable_bytes(std::span(bytes)));
                              return bytes;
                            }};
    return std::visit(handle, request);
  }

  [[nodiscard]] const Descriptor& held(const memory::BufferName& name) const {
    if (const auto found = buffers_.find(name); found != buffers_.end()) return found->second;
    throw make_error(ErrorCode::kNotFound, "{} no longer has that snapshot", host_name());
  }

  EventLoop loop_;
  std::map<memory::BufferName, Descriptor> buffers_;
  std::list<std::shared_ptr<Connection>> ranks_;
  Duration silence_{0};
  Listener listener_;
  std::shared_ptr<Connection> launch_;
};

}  // namespace

void run_keeper(const std::string& id) {
  // Slurm sends its warnings to every step of a job.
  for (const int number : {SIGUSR1, SIGUSR2}) std::signal(number, SIG_IGN);
  const std::optional<Invitation> launch = launch_invitation();
  if (!launch) throw invalid("only `stepwell launch` runs this command");
  Keeper keeper(*launch, id);
  for (;;) pause();
}

}  // namespace stepwell::launch
