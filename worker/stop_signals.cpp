#include <stepwell/run.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "worker/signal_name.h"

namespace stepwell {
namespace {

// Signal handlers belong to the process, so this is the one piece of state that runs share.
struct Catcher {
  std::atomic<int> arrivals{0};
  std::atomic<pid_t> process{0};
  int users = 0;
  struct sigaction earlier{};
};
std::mutex catchers_mutex;
std::array<Catcher, NSIG> catchers;

Catcher& catcher_of(int signal) { return catchers[static_cast<std::size_t>(signal)]; }

void on_signal(int signal) {
  Catcher& catcher = catcher_of(signal);
  const bool again = catcher.arrivals.fetch_add(1) > 0;
  // A forked child, such as a data loader, must outlive the stop signal but not its own parent's
  // TERM.
  const bool child = getpid() != catcher.process.load();
  if ((signal == SIGINT && again) || (signal == SIGTERM && child)) {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
}

// Some of oneDNN's matrix kernels point the stack at the start of a buffer on the heap, so a
// handler that ran on the thread's own stack would overwrite whatever lies before that buffer.
class HandlerStack {
 public:
  HandlerStack() {
    constexpr std::size_t kSize = std::size_t{256} << 10U;
    stack_t stack{};
    if (sigaltstack(nullptr, &stack) != 0 || (stack.ss_flags & SS_DISABLE) == 0) return;
    memory_.resize(kSize);
    stack = {.ss_sp = memory_.data(), .ss_size = kSize};
    sigaltstack(&stack, nullptr);
  }
  ~HandlerStack() {
    stack_t stack{};
    if (sigaltstack(nullptr, &stack) != 0 || stack.ss_sp != memory_.data()) return;
    stack.ss_flags = SS_DISABLE;
    sigaltstack(&stack, nullptr);
  }
  HandlerStack(const HandlerStack&) = delete;
  HandlerStack& operator=(const HandlerStack&) = delete;

 private:
  std::vector<std::byte> memory_;
};

bool can_ask_to_stop(std::int64_t signal) {
  for (const int fatal : {SIGKILL, SIGSTOP, SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) {
    if (signal == fatal) return false;
  }
  return signal > 0 && signal < NSIG && (signal <= SIGSYS || signal >= SIGRTMIN);
}

Error bad_signal(std::string_view name) {
  return make_error(ErrorCode::kInvalid,
                    "'{}' is not a signal that can ask for a stop; use one like USR1, USR2 or TERM",
                    name);
}

}  // namespace

StopSignals::StopSignals(std::vector<int> signals) : signals_(std::move(signals)) {
  for (const int signal : signals_) {
    if (!can_ask_to_stop(signal)) throw bad_signal(std::to_string(signal));
  }
  thread_local const HandlerStack handler_stack;
  const std::lock_guard lock(catchers_mutex);
  for (const int signal : signals_) {
    Catcher& catcher = catcher_of(signal);
    // A forked child never ends its parent's uses.
    if (catcher.process.exchange(getpid()) != getpid() && std::exchange(catcher.users, 0) > 0) {
      sigaction(signal, &catcher.earlier, nullptr);
    }
    if (catcher.users++ > 0) continue;
    catcher.arrivals = 0;
    struct sigaction action{};
    action.sa_handler = on_signal;
    action.sa_flags = SA_RESTART | SA_ONSTACK;
    sigaction(signal, &action, &catcher.earlier);
  }
}

StopSignals::~StopSignals() {
  const std::lock_guard lock(catchers_mutex);
  for (const int signal : signals_) {
    Catcher& catcher = catcher_of(signal);
    if (catcher.users == 0) continue;
    if (--catcher.users == 0) sigaction(signal, &catcher.earlier, nullptr);
  }
}

int StopSignals::received() const noexcept {
  for (const int signal : signals_) {
    if (catcher_of(signal).arrivals > 0) return signal;
  }
  return 0;
}

int parse_signal(std::string_view name) {
  std::string word = to_lower(name);
  if (word.starts_with("sig")) word.erase(0, 3);
  std::int64_t number = parse_integer(word).value_or(0);
  for (int signal = 1; signal <= SIGSYS; ++signal) {
    if (to_lower(signal_name(signal)) == "sig" + word) number = signal;
  }
  if (!can_ask_to_stop(number)) throw bad_signal(name);
  return static_cast<int>(number);
}

}  // namespace stepwell
