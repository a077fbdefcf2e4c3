#include "storage/stores/cloud/s3/credential_process.h"

#include <sys/wait.h>

#include <cerrno>
#include <csignal>

#include "base/error.h"
#include "base/spawn.h"

namespace stepwell::cloud {
namespace {

constexpr std::size_t kLongestOutput = kMiB;

// Ends a program that has not been collected, with all that it started.
struct ProcessGroup {
  pid_t leader = -1;

  ~ProcessGroup() {
    if (leader < 0) return;
    kill(-leader, SIGKILL);
    while (waitpid(leader, nullptr, 0) < 0 && errno == EINTR) {
    }
  }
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
  Pipe pipe;
  const Descriptor its_end = pipe.open();
  // In a group of its own it is also out of reach of the signal that asks a job to save.
  ProcessGroup group{spawn({words}, {.output = its_end.get(), .close_other_files = true})};
  if (const int cause = errno; group.leader < 0) {
    throw call.error(ErrorCode::kInvalid,
                     fmt::format("cannot start {}: {}", program, errno_text(cause)));
  }
  std::string output;
  while (true) {
    // If the host program collects children itself, the output alone must decide.
    const std::optional<int> status = collect_child(group.leader, 0);
    if (status) group.leader = -1;
    for (std::string more = pipe.read(); !more.empty(); more = pipe.read()) {
      output += more;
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
