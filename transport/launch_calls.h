#pragma once

#include <optional>

#include "transport/control.h"

// Calls to `stepwell launch` and to the processes that it keeps. A request is one frame, and so is
// its reply. An empty frame only says that its sender is still there.
namespace stepwell {

// How to reach `launch`, as hexadecimal digits; or words for why it does not listen.
inline constexpr const char* kLaunchLinkVariable = "STEPWELL_LAUNCH_LINK";
// Set in a job that is started ahead of time, to a name for that start.
inline constexpr const char* kStandbyVariable = "STEPWELL_STANDBY";

// Set for the ranks that `launch` starts itself, with neither mpirun nor srun.
inline constexpr const char* kLocalRanksVariable = "STEPWELL_LOCAL_RANKS";

// Keeps rank 0's invitation for the others. The name is KEY to ask for it, or KEY=TEXT to set it.
inline constexpr std::string_view kMeetingService = "meeting";

// Those that `launch` keeps end once it has been silent for so long.
inline constexpr Duration kLaunchSilence = std::chrono::seconds(60);

// Nothing without `launch`.
[[nodiscard]] std::optional<Invitation> launch_invitation();

// What a caller says first: its version, the service that it wants, and who it is.
[[nodiscard]] std::string launch_greeting(std::string_view service, std::string_view name = "");

// The caller gets what `work` returns, or the error that it throws.
void reply_with(Connection& caller, const std::function<std::string()>& work);

// For one thread at a time. After a failure of the connection, every call fails.
class Requester {
 public:
  // `whom` is for messages. Throws as `connect` does.
  Requester(EventLoop& loop, const Invitation& invitation, const std::string& greeting,
            std::string whom, Duration timeout, const std::function<void()>& poll = {});

  void send(std::string request) { connection_->send(std::move(request)); }

  // The reply to the oldest request that has none. Throws the error that the other end gives, or
  // kFailed if that end has gone or has been silent for `limit`.
  std::string receive(Duration limit, const std::function<void()>& poll = {});

 private:
  struct Inbox;

  std::string whom_;
  std::shared_ptr<Inbox> inbox_;
  std::shared_ptr<Connection> connection_;
};

// In a job that `launch --standby` has started ahead of time, waits until it is needed. If it never
// will be, the process ends here. Otherwise it returns at once.
void stand_by();

}  // namespace stepwell
