#pragma once

#include <stepwell/run_options.h>

#include <mutex>

#include "base/env.h"
#include "transport/launch_calls.h"
#include "worker/memory/buffer.h"
#include "worker/memory/messages.h"

namespace stepwell::memory {

// A rank's calls to `launch` and to keepers, from any thread. Its waits end once the job has.
class Calls {
 public:
  Calls(const Invitation& launch, Env env, const Timeouts& timeouts);

  // For how long a keeper may be silent.
  [[nodiscard]] Duration patience() const { return patience_; }

  std::string ask_launch(const ToLaunch& request);

  // Only for this host's keeper.
  [[nodiscard]] Descriptor create(const KeeperInfo& keeper, BufferName name, std::uint64_t size);

  void write(const KeeperInfo& keeper, BufferName name, std::uint64_t offset, Bytes bytes);
  void read(const KeeperInfo& keeper, BufferName name, std::uint64_t offset, MutableBytes out);

  // Lets go of the keepers' connections and of the buffers that were read.
  void hang_up();

 private:
  [[nodiscard]] Requester& caller_of(const KeeperInfo& keeper);
  std::string reply_of(Requester& caller, Duration limit) const;

  const Env env_;
  const Duration patience_;
  const Duration launch_patience_;
  std::mutex mutex_;
  EventLoop loop_;
  Requester launch_;
  std::map<std::int64_t, Requester> keepers_;
  std::map<BufferName, std::shared_ptr<Descriptor>> opened_;  // of this host's keeper
};

}  // namespace stepwell::memory
