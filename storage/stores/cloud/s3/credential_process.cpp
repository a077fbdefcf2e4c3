#include "storage/stores/cloud/s3/credential_process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>

#include "base/error.h"

namespace stepwell::cloud {
namespace {

constexpr std::size_t kLongestOutput = kMiB;

// A program whose output we read. It ends, with all that it started, when this object does.
class Child {
 public:
  Child() = default;
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  ~Child() {
    if (output_ >= 0) close(output_);
    if (id_ <= 0) return;
    kill(-id_, SIGKILL);
    while (waitpid(id_, nullptr, 0) < 0 && errno == EINTR) {
    }
  }

  // Returns an errno value. fork() is not safe beside MPI or direct I/O; posix_spawn is.
  int start(std::vector<std::string> words) {
    std::vector<char*> arguments;
    arguments.reserve(words.size() + 1);
    for (std::string& word : words) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) return errno;
    output_ = ends[0];

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
#if __GLIBC_PREREQ(2, 34)
    posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
#endif
    // In a group of its own it is also out of reach of the signal that asks a job to save.
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
    pid_t id = 0;
    const int result =
        posix_spawnp(&id, arguments[0], &actions, &attributes, arguments.data(), environ);
    if (result == 0) id_ = id;
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    return result;
  }

  // Appends what is waiting. False if nothing was.
  bool read_into(std::string& text) const {
    pollfd wanted{.fd = output_, .events = POLLIN, .revents = 0};
    if (poll(&wanted, 1, 0) <= 0) return false;
    std::array<char, 16 * kKiB> block{};
    const ssize_t count = read(output_, block.data(), block.size());
    if (count <= 0) return false;
    text.append(block.data(), static_cast<std::size_t>(count));
    return true;
  }

  // The exit status as a shell gives it, once there is one.
  std::optional<int> status() {
    int raw = 0;
    const pid_t ended = waitpid(id_, &raw, WNOHANG);
    if (ended == 0 || (ended < 0 && errno == EINTR)) return std::nullopt;
    // If the host program reaps children itself, the output alone must decide.
    id_ = 0;
    return WIFSIGNALED(raw) ? 128 + WTERMSIG(raw) : WEXITSTATUS(raw);
  }

 private:
  pid_t id_ = 0;
  int output_ = -1;
};

}  // namespace

std::vector<std::string> split_command(std::string_view command) {
  std::vector<std::string> words;
  bool in_word = false;
  char quote = 0;
  for (std::size_t i = 0; i < command.size(); ++i) {
    const char c = command[i];
    if (quote == 0 && (c == ' ' || c == '\t')) {
      in_word = false;
      continue;
    }
    if (!in_word) words.emplace_back();
    in_word = true;
    const char next = i + 1 < command.size() ? command[i + 1] : '\0';
    if (c == '\\' && next != 0 && (quote == 0 || (quote == '"' && (next == '"' || next == c)))) {
      words.back() += command[++i];
    } else if (quote == 0 && (c == '"' || c == '\'')) {
      quote = c;
    } else if (c == quote) {
      quote = 0;
    } else {
      words.back() += c;
    }
  }
  if (quote != 0 || words.empty()) {
    throw Error(ErrorCode::kInvalid, "credential_process is empty or has an unclosed quote");
  }
  return words;
}

std::string run_credential_process(const Call& call, std::string_view command) {
  std::vector<std::string> words = split_command(command);
  words[0] = call.session().variables.expand_home(words[0]);
  const std::string program = printable(words[0].substr(0, words[0].find('=')));
  Child child;
  if (const int cause = child.start(std::move(words)); cause != 0) {
    throw call.error(ErrorCode::kInvalid,
                     fmt::format("cannot start {}: {}", program, errno_text(cause)));
  }
  std::string output;
  while (true) {
    const std::optional<int> status = child.status();
    while (child.read_into(output)) {
      if (output.size() > kLongestOutput) {
        throw call.error(ErrorCode::kInvalid, program + " printed more than 1 MiB");
      }
    }
    if (status == 0) return output;
    if (status) {
      throw call.error(
          ErrorCode::kDenied,
          fmt::format("{} ended with status {}; run it by hand to see why", program, *status));
    }
    if (call.time_left() <= Duration::zero()) {
      throw call.error(ErrorCode::kTimeout,
                       program + " did not finish in time; it cannot ask for input here");
    }
    call.clock().sleep(std::chrono::milliseconds(5));
  }
}

}  // namespace stepwell::cloud
