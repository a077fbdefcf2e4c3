#include "launch/child.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <poll.h>
#include <spawn.h>
#include <stepwell/error.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <array>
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

struct PipeEnds {
  Descriptor read;
  Descriptor write;
};

PipeEnds make_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot make a pipe");
  }
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

// Returns the end for the child.
Descriptor connect(Pipe& pipe) {
  PipeEnds ends = make_pipe();
  fcntl(ends.read.get(), F_SETFL, O_NONBLOCK);
  pipe = Pipe(std::move(ends.read));
  return std::move(ends.write);
}

void close_all_but_input() {
#ifdef SYS_close_range
  if (syscall(SYS_close_range, 1U, ~0U, 0U) == 0) return;
#endif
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

std::vector<std::string> environment_of(const Invocation& invocation) {
  const auto& added = invocation.environment;
  std::vector<std::string> all;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    const std::string name = text.substr(0, text.find('='));
    if (!added.contains(name) && !invocation.without.contains(name)) all.push_back(text);
  }
  for (const auto& [name, value] : added) all.push_back(fmt::format("{}={}", name, value));
  return all;
}

std::vector<char*> pointers(std::vector<std::string>& texts) {
  std::vector<char*> result;
  result.reserve(texts.size() + 1);
  for (std::string& text : texts) result.push_back(text.data());
  result.push_back(nullptr);
  return result;
}

Error cannot_start(const std::string& name, const std::string& reason) {
  return {ErrorCode::kInvalid, fmt::format("cannot start '{}': {}", name, reason)};
}

pid_t spawn(const Invocation& invocation, pid_t group, bool share_input, int output, int errors) {
  std::vector<std::string> words = invocation.words;
  std::vector<std::string> environment = environment_of(invocation);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  if (!share_input) posix_spawn_file_actions_addopen(&files, 0, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  if (errors >= 0) posix_spawn_file_actions_adddup2(&files, errors, STDERR_FILENO);

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setpgroup(&attributes, group);
  sigset_t set;
  sigemptyset(&set);
  posix_spawnattr_setsigmask(&attributes, &set);
  // A shell starts background jobs with SIGINT ignored, and we pass that signal on.
  sigaddset(&set, SIGINT);
  posix_spawnattr_setsigdefault(&attributes, &set);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
  pid_t pid = -1;
  const int failure = posix_spawnp(&pid, words.at(0).c_str(), &files, &attributes,
                                   pointers(words).data(), pointers(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (failure == 0) return pid;
  const bool maybe_script = failure == ENOEXEC || failure == ENOENT;
  throw cannot_start(words[0],
                     errno_text(failure) + (maybe_script ? "; a script needs a first line such as "
                                                           "#!/bin/sh, and Unix line ends"
                                                         : ""));
}

bool is_program(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

}  // namespace

std::string Pipe::read() {
  if (!is_open()) return {};
  int waiting = 0;
  ioctl(descriptor(), FIONREAD, &waiting);
  std::string text(std::max(waiting, 1), '\0');
  const ssize_t size = ::read(descriptor(), text.data(), text.size());
  if (size > 0) return text.erase(size);
  if (size == 0 || (errno != EAGAIN && errno != EINTR)) descriptor_ = Descriptor();
  return {};
}

Child::Child(const Invocation& invocation, Errors errors, Input input) {
  require_program(invocation.words.at(0));
  PipeEnds lifeline = make_pipe();
  guard_ = start_guard(lifeline.read.get());
  lifeline_ = std::move(lifeline.write);
  try {
    const Descriptor output_end = connect(output_);
    const Descriptor errors_end = errors == Errors::kPiped ? connect(errors_) : Descriptor();
    const bool share_input = input == Input::kShared && isatty(STDIN_FILENO) == 0;
    pid_ = spawn(invocation, guard_, share_input, output_end.get(), errors_end.get());
  } catch (...) {
    end();
    throw;
  }
}

Child::~Child() { end(); }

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
  int raw = 0;
  if (!status_ && waitpid(pid_, &raw, WNOHANG) == pid_) {
    status_ = WIFSIGNALED(raw) ? 128 + WTERMSIG(raw) : WEXITSTATUS(raw);
  }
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

void Child::reap_orphans() const {
  for (;;) {
    siginfo_t info{};
    waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT);
    if (info.si_pid == 0 || info.si_pid == pid_ || info.si_pid == guard_) return;
    waitpid(info.si_pid, nullptr, 0);
  }
}

void require_program(const std::string& name) {
  if (name.find('/') != std::string::npos) {
    if (is_program(name)) return;
    throw cannot_start(name, access(name.c_str(), F_OK) == 0 ? "it is not an executable file"
                                                             : "there is no such file");
  }
  const std::string path = environment_variable("PATH").value_or("");
  std::istringstream folders((path.empty() ? "/bin:/usr/bin" : path) + ":");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (is_program(std::filesystem::path(folder) / name)) return;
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
