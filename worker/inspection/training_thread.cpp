#include "worker/inspection/training_thread.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <link.h>
#include <semaphore.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <functional>
#include <mutex>
#include <sstream>
#include <thread>

#include "base/env.h"

namespace stepwell {
namespace {

using namespace std::chrono_literals;
using Address = std::uintptr_t;

constexpr std::array kMpiLibraries{"libmpi", "libopen-", "mca_", "libuc", "libfabric", "libpsm"};
// Hand-written kernels can have wrong unwind tables, which crash the unwinder. These have none.
constexpr std::array kWaitingLibraries{"libc.so", "libpthread", "linux-vdso", "libevent"};
constexpr std::size_t kMostWaitSites = 4096;

bool is_one_of(const std::string& path, std::span<const char* const> names) {
  const std::string file = std::filesystem::path(path).filename();
  return std::ranges::any_of(names, [&](const char* name) { return file.starts_with(name); });
}

struct Code {
  std::string library;
  Address begin = 0;
  Address end = 0;

  [[nodiscard]] bool holds(Address address) const { return address >= begin && address < end; }
};

std::vector<Code> loaded_code() {
  std::vector<Code> all;
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t /*size*/, void* out) {
        for (const auto& part : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
          if (part.p_type != PT_LOAD || (part.p_flags & PF_X) == 0) continue;
          const Address begin = library->dlpi_addr + part.p_vaddr;
          static_cast<std::vector<Code>*>(out)->push_back(
              {library->dlpi_name, begin, begin + part.p_memsz});
        }
        return 0;
      },
      &all);
  return all;
}

StackFrame frame_at(Address address) {
  Dl_info found{};
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  if (dladdr(reinterpret_cast<void*>(address), &found) == 0) return {"?", "generated code", ""};
  if (found.dli_sname == nullptr) {
    const Address offset = address - reinterpret_cast<Address>(found.dli_fbase);
    return {"?", found.dli_fname, fmt::format("{:#x}", offset)};
  }
  const std::unique_ptr<char, decltype(&std::free)> plain(
      abi::__cxa_demangle(found.dli_sname, nullptr, nullptr, nullptr), &std::free);
  const std::string name = plain ? plain.get() : found.dli_sname;
  return {name.substr(0, name.find_first_of("(<[")), found.dli_fname, ""};
}

// What the kernel says of a thread.
struct Posture {
  enum class Kind { kUnknown, kRunning, kOnFutex, kAsleep };
  Kind kind = Kind::kUnknown;
  Address stack_pointer = 0;
  Address instruction = 0;
};

using Line = std::array<char, 256>;

// Empty if it cannot be read.
Line read_line(const Descriptor& file) {
  Line line{};
  return pread(file.get(), line.data(), line.size() - 1, 0) > 0 ? line : Line{};
}

// The file says "running", or has the call's number and arguments and then the two addresses.
Posture posture_of(const Descriptor& syscall) {
  const Line line = read_line(syscall);
  const std::string_view text = line.data();
  const std::size_t last = text.rfind(' ');
  if (last == std::string_view::npos) {
    return {text.empty() ? Posture::Kind::kUnknown : Posture::Kind::kRunning};
  }
  const bool on_futex = std::strtol(line.data(), nullptr, 10) == SYS_futex;
  return {on_futex ? Posture::Kind::kOnFutex : Posture::Kind::kAsleep,
          std::strtoull(&line[text.rfind(' ', last - 1) + 1], nullptr, 16),
          std::strtoull(&line[last], nullptr, 16)};
}

// On a crowded host, a thread that yields is hardly ever on a processor for a timer to find it.
bool has_yielded_between(const Line& schedstat_before, const Line& schedstat_after) {
  constexpr std::int64_t kLongestTurnNs = 100'000;
  struct Turns {
    explicit Turns(const Line& line) {
      std::istringstream(line.data()) >> run_ns >> queued_ns >> count;
    }
    std::int64_t run_ns = 0;
    std::int64_t queued_ns = 0;
    std::int64_t count = 0;
  };
  const Turns before(schedstat_before);
  const Turns after(schedstat_after);
  return after.run_ns - before.run_ns < kLongestTurnNs * (after.count - before.count);
}

// glibc 2.28 has no gettid and no tgkill.
pid_t this_thread_id() { return static_cast<pid_t>(syscall(SYS_gettid)); }

// One capture at a time, shared with the signal's handler.
struct Capture {
  static constexpr pid_t kNobody = 0;
  static constexpr pid_t kTaken = -1;

  Capture() noexcept { sem_init(&done, 0, 0); }

  std::timed_mutex turn;
  std::atomic<pid_t> wanted = kNobody;
  sem_t done{};  // the one thing that a handler may wake a thread with
  std::span<const Code> safe_to_unwind;
  Address instruction = 0;
  Address stack_pointer = 0;
  std::array<void*, 64> returns{};
  int depth = 0;
} capture;

void take_capture(int /*signal*/, siginfo_t* /*info*/, void* context) {
  const int error = errno;
  pid_t self = this_thread_id();
  if (!capture.wanted.compare_exchange_strong(self, Capture::kTaken)) return;
  const mcontext_t& registers = static_cast<ucontext_t*>(context)->uc_mcontext;
#ifdef __x86_64__
  capture.instruction = static_cast<Address>(registers.gregs[REG_RIP]);
  capture.stack_pointer = static_cast<Address>(registers.gregs[REG_RSP]);
#else
  capture.instruction = registers.pc;
  capture.stack_pointer = registers.sp;
#endif
  const bool safe = std::ranges::any_of(
      capture.safe_to_unwind, [](const Code& code) { return code.holds(capture.instruction); });
  capture.depth = safe ? backtrace(capture.returns.data(), capture.returns.size()) : 0;
  sem_post(&capture.done);
  errno = error;
}

// A real-time signal that the program leaves unused; 0 if there is none, or it has taken ours
// since.
int capture_signal() {
  const auto handler_of = [](int signal) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    return action.sa_sigaction;
  };
  static const int chosen = [&] {
    for (int signal = SIGRTMAX - 8; signal > SIGRTMIN; --signal) {
      if (handler_of(signal) != nullptr) continue;
      struct sigaction action{};
      action.sa_sigaction = take_capture;
      action.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK;
      if (sigaction(signal, &action, nullptr) == 0) return signal;
    }
    return 0;
  }();
  return chosen != 0 && handler_of(chosen) == take_capture ? chosen : 0;
}

struct Captured {
  Address stack_pointer = 0;
  std::vector<Address> addresses;  // innermost first; empty if the thread did not answer
};

bool capture_ends_within(Duration time) {
  const std::chrono::nanoseconds end = std::chrono::system_clock::now().time_since_epoch() + time;
  const timespec deadline{end / 1s, (end % 1s).count()};
  while (sem_timedwait(&capture.done, &deadline) != 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

Captured capture_thread(pid_t thread, std::span<const Code> safe_to_unwind, Duration patience,
                        const std::function<void(int signal)>& send) {
  const int signal = capture_signal();
  const std::unique_lock turn(capture.turn, patience);
  if (signal == 0 || !turn) return {};
  capture.safe_to_unwind = safe_to_unwind;
  capture.wanted = thread;
  send(signal);
  while (!capture_ends_within(patience)) {
    pid_t untaken = thread;
    if (capture.wanted.compare_exchange_strong(untaken, Capture::kNobody)) return {};
  }
  Captured captured{capture.stack_pointer, {capture.instruction}};
  bool past_handler = false;
  for (void* const pointer :
       std::span(capture.returns).first(static_cast<std::size_t>(capture.depth))) {
    const auto address = reinterpret_cast<Address>(pointer);
    // A call can be its function's last instruction.
    if (past_handler) captured.addresses.push_back(address - 1);
    past_handler = past_handler || address == capture.instruction;
  }
  return captured;
}

// Listed once, since a child that is forked during the listing can never load a library.
const std::vector<Code>& waiting_code() {
  static const std::vector<Code> listed = [] {
    std::vector<Code> all = loaded_code();
    std::erase_if(all, [](const Code& code) {
      return !is_one_of(code.library, kMpiLibraries) && !is_one_of(code.library, kWaitingLibraries);
    });
    return all;
  }();
  return listed;
}

// For a thread that runs, or waits on a futex, which its library waits on again.
Captured unwind(pid_t thread) {
  // The unwinder loads itself and allocates when it first meets new code, which a handler must not.
  std::array<void*, 2> unused{};
  backtrace(unused.data(), unused.size());
  return capture_thread(thread, waiting_code(), 500ms,
                        [&](int signal) { syscall(SYS_tgkill, getpid(), thread, signal); });
}

std::vector<StackFrame> frames_of(const std::vector<Address>& addresses) {
  std::vector<StackFrame> frames;
  for (const Address address : addresses) {
    StackFrame frame = frame_at(address);
    if (frame.function.starts_with("Py") || frame.function.starts_with("_Py")) break;
    // What lies below a call of MPI differs from moment to moment.
    if (frame.function.starts_with("PMPI_")) frame.function.erase(0, 1);
    if (frame.function.starts_with("MPI_")) frames.clear();
    frames.push_back(std::move(frame));
  }
  return frames;
}

}  // namespace

TrainingThread::TrainingThread()
    : id_(this_thread_id()),
      handle_(pthread_self()),
      syscall_(open("/proc/thread-self/syscall", O_RDONLY | O_CLOEXEC)),
      schedstat_(open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC)) {
  pthread_getcpuclockid(handle_, &cpu_clock_);
}

std::vector<StackFrame> TrainingThread::native_stack() const {
  std::vector<StackFrame> frames;
  // MPI spins through code that may not unwind, and takes short naps.
  const bool has_mpi = std::ranges::any_of(
      waiting_code(), [](const Code& code) { return is_one_of(code.library, kMpiLibraries); });
  for (int tries = 0; tries < (has_mpi ? 20 : 1) && frames.size() < 2; ++tries) {
    if (tries > 0) std::this_thread::sleep_for(2ms);
    const Posture posture = posture_of(syscall_);
    if (posture.kind == Posture::Kind::kUnknown) break;
    const bool asleep = posture.kind == Posture::Kind::kAsleep;
    const std::vector<Address> addresses =
        asleep ? std::vector{posture.instruction} : unwind(id_).addresses;
    if (addresses.empty()) break;
    frames = frames_of(addresses);
  }
  return frames;
}

bool TrainingThread::blocked_in_collective() {
  const Posture posture = posture_of(syscall_);
  if (posture.kind != Posture::Kind::kOnFutex) return false;
  // A loop waits in the same few places over and over, so each is unwound once.
  if (!waits_at_.contains(posture.stack_pointer) && waits_at_.size() < kMostWaitSites) {
    const Captured captured = unwind(id_);
    if (captured.stack_pointer != posture.stack_pointer) return false;
    waits_at_[posture.stack_pointer] = !wait_in(frames_of(captured.addresses)).empty();
  }
  const auto found = waits_at_.find(posture.stack_pointer);
  return found != waits_at_.end() && found->second;
}

bool TrainingThread::spins_in_mpi() const {
  if (posture_of(syscall_).kind != Posture::Kind::kRunning) return false;
  // A timer on the thread's own processor time cannot catch it on its way into a sleep.
  std::optional<timer_t> timer;
  const Line before = read_line(schedstat_);
  const Captured captured = capture_thread(id_, {}, 30ms, [&](int signal) {
    sigevent event{.sigev_signo = signal, .sigev_notify = SIGEV_THREAD_ID};
    event._sigev_un._tid = id_;
    const itimerspec at_once{.it_value = {.tv_nsec = 1000}};
    if (timer_t made{}; timer_create(cpu_clock_, &event, &made) == 0) {
      timer = made;
      timer_settime(made, 0, &at_once, nullptr);
    }
  });
  if (timer) timer_delete(*timer);
  if (captured.addresses.empty()) {
    return has_yielded_between(before, read_line(schedstat_)) &&
           posture_of(syscall_).kind == Posture::Kind::kRunning;
  }
  const Address address = captured.addresses.front();
  for (const Code& code : waiting_code()) {
    if (!code.holds(address)) continue;
    if (is_one_of(code.library, kMpiLibraries)) return true;
    const std::string function = frame_at(address).function;
    return function.find("yield") != std::string::npos ||
           function.find("poll") != std::string::npos;
  }
  return false;
}

std::string wait_in(const std::vector<StackFrame>& native_stack) {
  std::string wait;
  for (const StackFrame& frame : native_stack) {
    const std::string& name = frame.function;
    if (name.starts_with("MPI_")) return name;
    if (name.ends_with("RecvWork::wait")) return "recv";
    if (name.ends_with("SendWork::wait")) return "send";
    if (name.starts_with("c10d::") || name.starts_with("gloo::")) wait = "a collective";
  }
  return wait;
}

std::string loaded_library(std::string_view name) {
  for (const Code& code : loaded_code()) {
    if (std::filesystem::path(code.library).filename().string().starts_with(name))
      return code.library;
  }
  return "";
}

}  // namespace stepwell
