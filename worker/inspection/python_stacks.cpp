#include "worker/inspection/python_stacks.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <mutex>
#include <sstream>

#include "base/bytes.h"

namespace stepwell {
namespace {

constexpr int kGilPatienceMs = 1000;

std::mutex source_mutex;
PythonStackSource python_source;

// Lines such as `Thread 0x7f00` and `  File "data.py", line 41 in read_a_batch`.
PythonStacks parse_stacks(const std::string& text) {
  PythonStacks stacks;
  std::vector<StackFrame>* frames = nullptr;
  std::istringstream in(text);
  for (std::string line; std::getline(in, line);) {
    const std::size_t number = line.rfind("\", line ");
    const std::size_t name = line.find(" in ", number);
    if (const std::size_t id = line.find("hread 0x"); !line.starts_with(' ') && id != line.npos) {
      frames = &stacks.threads[std::strtoull(&line[id + 8], nullptr, 16)];
    } else if (frames != nullptr && line.starts_with("  File \"") && name != line.npos) {
      frames->push_back({line.substr(name + 4), line.substr(8, number - 8),
                         line.substr(number + 8, name - number - 8)});
    }
  }
  std::erase_if(stacks.threads, [](const auto& thread) {
    return thread.second.empty() || thread.second.back().file.ends_with("stepwell/_stacks.py");
  });
  return stacks;
}

}  // namespace

void offer_python_stacks(PythonStackSource source) {
  const std::lock_guard lock(source_mutex);
  python_source = source;
}

PythonStacks read_python_stacks() {
  const std::lock_guard lock(source_mutex);
  const auto [channel, signal, file] = python_source;
  if (channel < 0) return {};
  std::string text(kMiB, '\0');
  const auto cut_to = [&](ssize_t size) {
    text.resize(static_cast<std::size_t>(std::max<ssize_t>(size, 0)));
  };
  // Answers that came too late.
  while (recv(channel, text.data(), text.size(), MSG_DONTWAIT) > 0) {
  }
  send(channel, "?", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (pollfd answer{channel, POLLIN, 0}; poll(&answer, 1, kGilPatienceMs) > 0) {
    cut_to(recv(channel, text.data(), text.size(), MSG_DONTWAIT));
    return parse_stacks(text);
  }
  // No frame changes while one thread keeps the GIL in C code, so they can be read without it.
  struct sigaction action{};
  if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler == SIG_DFL) return {};
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, signal);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  lseek(file, 0, SEEK_SET);
  raise(signal);
  cut_to(pread(file, text.data(),
               std::min(text.size(), static_cast<std::size_t>(lseek(file, 0, SEEK_CUR))), 0));
  PythonStacks stacks = parse_stacks(text);
  stacks.gil_is_held = true;
  return stacks;
}

}  // namespace stepwell
