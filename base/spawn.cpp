#include "base/spawn.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <spawn.h>
#include <sys/ioctl.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <system_error>

namespace stepwell {
namespace {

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

// One by one, since posix_spawn_file_actions_addclosefrom_np needs glibc 2.34.
void close_other_files(posix_spawn_file_actions_t& files) {
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", error)) {
    const int descriptor = std::stoi(entry.path().filename().string());
    if (descriptor > STDERR_FILENO) posix_spawn_file_actions_addclose(&files, descriptor);
  }
}

}  // namespace

Descriptor Pipe::open() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot make a pipe");
  }
  descriptor_ = Descriptor(ends[0]);
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  return Descriptor(ends[1]);
}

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

pid_t spawn(const Invocation& invocation, const SpawnOptions& options) {
  std::vector<std::string> words = invocation.words;
  std::vector<std::string> environment = environment_of(invocation);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  const auto give = [&](int ours, int its, int mode) {
    if (ours < 0) posix_spawn_file_actions_addopen(&files, its, "/dev/null", mode, 0);
    if (ours >= 0 && ours != its) posix_spawn_file_actions_adddup2(&files, ours, its);
  };
  give(options.output, STDOUT_FILENO, O_WRONLY);
  give(options.errors, STDERR_FILENO, O_WRONLY);
  give(options.input, STDIN_FILENO, O_RDONLY);
  if (options.close_other_files) close_other_files(files);

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setpgroup(&attributes, options.group);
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
  errno = failure;
  return failure == 0 ? pid : -1;
}

std::optional<int> collect_child(pid_t child, std::optional<int> if_gone) {
  int raw = 0;
  const pid_t ended = waitpid(child, &raw, WNOHANG);
  if (ended <= 0) return ended == 0 ? std::nullopt : if_gone;
  return WIFSIGNALED(raw) ? 128 + WTERMSIG(raw) : WEXITSTATUS(raw);
}

}  // namespace stepwell
