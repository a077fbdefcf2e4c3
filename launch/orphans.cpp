#include "launch/orphans.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "launch/child.h"

namespace stepwell::launch {
namespace {

constexpr std::chrono::seconds kPatience{10};

std::set<pid_t> children() {
  std::set<pid_t> found;
  siginfo_t info{};
  if (waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) != 0) return found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const std::string name = entry.path().filename();
    if (name.find_first_not_of("0123456789") != std::string::npos) continue;
    std::string line;
    std::getline(std::ifstream(entry.path() / "stat"), line, '\0');
    std::istringstream after_name(line.substr(line.rfind(')') + 1));
    char state = 0;
    pid_t parent = 0;
    if (after_name >> state >> parent && parent == getpid()) found.insert(std::stoi(name));
  }
  return found;
}

}  // namespace

Orphans::Orphans() : inherited_(children()) { prctl(PR_SET_CHILD_SUBREAPER, 1); }

// Only direct children are signalled: their ids cannot pass to a stranger before we collect them.
// Their own children become ours, for the next round.
std::vector<pid_t> Orphans::kill_all() const {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  for (;;) {
    std::vector<pid_t> left;
    const auto lock = Child::lock_all();
    for (const pid_t pid : children()) {
      if (inherited_.contains(pid) || Child::any_owns(pid)) continue;
      kill(pid, SIGKILL);
      waitpid(pid, nullptr, WNOHANG);
      left.push_back(pid);
    }
    if (left.empty() || std::chrono::steady_clock::now() > deadline) return left;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

}  // namespace stepwell::launch
