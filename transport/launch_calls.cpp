#include "transport/launch_calls.h"

#include <condition_variable>
#include <deque>
#include <filesystem>
#include <mutex>

#include "base/error.h"
#include "base/logger.h"
#include "base/machine.h"
#include "base/text.h"
#include "base/wire.h"

namespace stepwell {
namespace {

// The last byte of a reply.
constexpr char kReplyIsResult = '+';
constexpr char kReplyIsError = '-';

bool has_opened_a_gpu() {
  std::error_code ignored;
  for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    if (std::filesystem::read_symlink(file, ignored) == "/dev/nvidia-uvm") return true;
  }
  return false;
}

void await_release(const std::string& name) {
  if (has_opened_a_gpu()) {
    Logger().warn(
        "this job had set CUDA up before its first call to stepwell, so as a standby it may have "
        "taken GPU memory from the job before it; make that call first");
  }
  EventLoop loop;
  Requester launch(loop, launch_invitation().value(), launch_greeting("standby", name), "launch",
                   kLaunchSilence);
  loop.every(std::chrono::milliseconds(500), [&] { launch.send(""); });
  std::string reply;
  try {
    reply = launch.receive(kLaunchSilence);
  } catch (const Error&) {
    loop.stop();
    throw;
  }
  loop.stop();
  const auto variables = wire::decode<std::map<std::string, std::string>>(reply).value();
  for (const auto& [variable, value] : variables) setenv(variable.c_str(), value.c_str(), 1);
  unsetenv(kStandbyVariable);
}

}  // namespace

std::optional<Invitation> launch_invitation() {
  const std::optional<std::string> text = environment_variable(kLaunchLinkVariable);
  if (!text) return std::nullopt;
  if (const auto invitation = from_hex(*text)) return Invitation::decode(*invitation);
  throw invalid("the ranks cannot call `stepwell launch`: {}", *text);
}

std::string launch_greeting(std::string_view service, std::string_view name) {
  return fmt::format("{} {} {}", version(), service, name);
}

void reply_with(Connection& caller, const std::function<std::string()>& work) {
  try {
    caller.send(work() + kReplyIsResult);
  } catch (const std::exception& error) {
    caller.send(std::string(error.what()) + kReplyIsError);
  }
}

struct Requester::Inbox {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::string> replies;
  Duration silence{0};
  std::string failure;
};

Requester::Requester(EventLoop& loop, const Invitation& invitation, const std::string& greeting,
                     std::string whom, Duration timeout, const std::function<void()>& poll)
    : whom_(std::move(whom)), inbox_(std::make_shared<Inbox>()) {
  try {
    connection_ = connect(loop, invitation, greeting, timeout, poll);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInterrupted) throw;
    throw make_error(ErrorCode::kFailed, "{} cannot reach {}: {}", host_name(), whom_,
                     error.what());
  }
  connection_->start(
      [inbox = inbox_](std::string frame) {
        const std::lock_guard lock(inbox->mutex);
        inbox->silence = {};
        if (frame.empty() || !inbox->failure.empty()) return;
        inbox->replies.push_back(std::move(frame));
        inbox->changed.notify_all();
      },
      [inbox = inbox_](const std::string& reason) {
        const std::lock_guard lock(inbox->mutex);
        if (inbox->failure.empty()) inbox->failure = "is gone: " + reason;
        inbox->changed.notify_all();
      });
}

std::string Requester::receive(Duration limit, const std::function<void()>& poll) {
  // Counted in slices, so that a pause of this process is not taken for the other's silence.
  constexpr Duration kSlice = std::chrono::milliseconds(50);
  Inbox& inbox = *inbox_;
  std::unique_lock lock(inbox.mutex);
  inbox.silence = {};
  const auto has_news = [&] { return !inbox.replies.empty() || !inbox.failure.empty(); };
  while (!inbox.changed.wait_for(lock, kSlice, has_news)) {
    inbox.silence += kSlice;
    if (inbox.silence >= limit) inbox.failure = "has not answered for " + format_duration(limit);
    lock.unlock();
    if (poll) poll();
    lock.lock();
  }
  if (inbox.replies.empty()) throw make_error(ErrorCode::kFailed, "{} {}", whom_, inbox.failure);
  std::string reply = std::move(inbox.replies.front());
  inbox.replies.pop_front();
  const bool failed = reply.back() == kReplyIsError;
  reply.pop_back();
  if (failed) throw Error(ErrorCode::kFailed, reply);
  return reply;
}

void stand_by() {
  try {
    if (const auto name = environment_variable(kStandbyVariable)) await_release(*name);
  } catch (const std::exception& error) {
    // After a throw, the program's own cleaning up could harm the job that is running.
    Logger().error("this standby ends: {}", error.what());
    std::_Exit(1);
  }
}

}  // namespace stepwell
