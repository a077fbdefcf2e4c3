#include "launch/child.h"

#include <fmt/ranges.h>
#include <poll.h>
#include <stepwell/error.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <sstream>
#include <system_error>

#include "base/error.h"
#include "base/machine.h"

namespace stepwell::launch {
namespace {

constexpr unsigned kGuardGraceSeconds = 2;

void close_all_but_input() {
  constexpr long kCloseRange = 436;  // older headers lack SYS_close_range
  if (syscall(kCloseRange, 1U, ~0U, 0U) == 0) return;
  for (int descriptor = 1; descriptor < 4096; ++descriptor) close(descriptor);
}

// Forks a process that leads a new group, and ends that group when `lifeline` closes. The kernel's
// own parent-death signal would reach only the command, not what the command has started.
pid_t start_guard(int lifeline) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const pid_t pid = fork();
  if (pid == 0) {
    if (setpgid(0, 0) != 0) _exit(1);
    dup2(lifeline, STDIN_FILENO);
    close_all_but_input();
    pollfd closed{STDIN_FILENO, POLLIN, 0};
    while (poll(&closed, 1, -1) <= 0) {
    }
    kill(0, SIGTERM);
    sleep(kGuardGraceSeconds);
    kill(0, SIGKILL);
    _exit(0);
  }
  const int failure = errno;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (pid < 0) throw std::system_error(failure, std::generic_category(), "cannot start a process");
  setpgid(pid, pid);
  return pid;
}

Error cannot_start(const std::string& name, const std::string& reason) {
  return invalid("cannot start '{}': {}", name, reason);
}

bool is_program(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

std::set<const Child*>& all_children() {
  static std::set<const Child*> all;
  return all;
}

}  // namespace

std::unique_lock<std::mutex> Child::lock_all() {
  static std::mutex mutex;
  return std::unique_lock(mutex);
}

bool Child::any_owns(pid_t pid) {
  return std::ranges::any_of(all_children(), [&](const Child* child) { return child->owns(pid); });
}

Child::Child(const Invocation& invocation, Errors errors, Input input) {
  require_program(invocation.words.at(0));
  const auto lock = lock_all();
  Pipe lifeline;
  lifeline_ = lifeline.open();
  guard_ = start_guard(lifeline.descriptor());
  try {
    const Descriptor output_end = output_.open();
    const Descriptor errors_end = errors == Errors::kPiped ? errors_.open() : Descriptor();
    const bool share_input = input == Input::kShared && isatty(STDIN_FILENO) == 0;
    pid_ = spawn(invocation, {share_input ? STDIN_FILENO : -1, output_end.get(),
                              errors_end ? errors_end.get() : STDERR_FILENO, guard_});
    if (pid_ > 0) {
      all_children().insert(this);
      return;
    }
    const int failure = errno;
    const char* advice = "; a script needs a first line such as #!/bin/sh, and Unix line ends";
    throw cannot_start(
        invocation.words[0],
        errno_text(failure) + (failure == ENOEXEC || failure == ENOENT ? advice : ""));
  } catch (...) {
    end();
    throw;
  }
}

Child::~Child() {
  const auto lock = lock_all();
  end();
  all_children().erase(this);
}

void Child::end() {
  if (pid_ > 0 && !status()) {
    signal_group(SIGKILL);
    signal(SIGKILL);
    // One that is stuck in the kernel must not hold us too.
    for (int i = 0; i < 1000 && !status(); ++i) poll(nullptr, 0, 2);
  }
  kill(guard_, SIGKILL);
  waitpid(guard_, nullptr, 0);
}

std::optional<int> Child::status() {
  if (!status_) status_ = collect_child(pid_);
  return status_;
}

void Child::signal(int number) const {
  if (!status_) kill(pid_, number);
}

void Child::signal_group(int number) const {
  kill(-guard_, number);
  // `timeout` and `setsid` leave the group that they were started in.
  if (!status_ && getpgid(pid_) != guard_) signal(number);
}

void reap_orphans(const std::function<bool(pid_t)>& is_owned) {
  const auto lock = Child::lock_all();
  for (;;) {
    siginfo_t info{};
    waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT);
    if (info.si_pid == 0 || is_owned(info.si_pid) || Child::any_owns(info.si_pid)) return;
    waitpid(info.si_pid, nullptr, 0);
  }
}

std::string path_of_program(const std::string& name) {
  if (name.find('/') != std::string::npos) return is_program(name) ? name : "";
  const std::string path = environment_variable("PATH").value_or("");
  std::istringstream folders((path.empty() ? "/bin:/usr/bin" : path) + ":");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (const auto file = std::filesystem::path(folder) / name; is_program(file)) return file;
  }
  return {};
}

void require_program(const std::string& name) {
  if (!path_of_program(name).empty()) return;
  if (name.find('/') != std::string::npos) {
    throw cannot_start(name, access(name.c_str(), F_OK) == 0 ? "it is not an executable file"
                                                             : "there is no such file");
  }
  std::string reason = "it is not in PATH";
  if (name.find(' ') != std::string::npos) reason += "; no shell splits it, so use `sh -c '...'`";
  if (is_program(name)) reason += fmt::format("; write ./{} for the one in this folder", name);
  throw cannot_start(name, reason);
}

std::string describe_status(int status) {
  const int number = status - 128;
  if (number <= 0 || number >= NSIG) return fmt::format("exit status {}", status);
  return fmt::format("exit status {} (signal {}, {})", status, number, strsignal(number));
}

}  // namespace stepwell::launch
