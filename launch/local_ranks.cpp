#include "launch/local_ranks.h"

#include <csignal>
#include <map>

#include "base/error.h"
#include "base/logger.h"
#include "base/machine.h"
#include "base/spawn.h"
#include "base/text.h"
#include "launch/child.h"
#include "launch/event_filter.h"
#include "launch/signals.h"
#include "transport/launch_calls.h"

namespace stepwell::launch {
namespace {

// For the others to say what they saw.
constexpr Duration kLastWordsPatience = std::chrono::seconds(1);

pid_t start_rank(int rank, int size, const std::vector<std::string>& command) {
  const Invocation invocation{command,
                              {{kLocalRanksVariable, "1"},
                               {"RANK", std::to_string(rank)},
                               {"LOCAL_RANK", std::to_string(rank)},
                               {"WORLD_SIZE", std::to_string(size)},
                               {"LOCAL_WORLD_SIZE", std::to_string(size)}},
                              // These would speak of whatever started `launch`.
                              {"MASTER_ADDR", "TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_SIZE",
                               "PMIX_RANK", "PMI_RANK", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}};
  // In our own group, which is what `launch` ends.
  const pid_t pid =
      spawn(invocation, {rank == 0 ? STDIN_FILENO : -1, STDOUT_FILENO, STDERR_FILENO, getpgrp()});
  if (pid < 0) throw invalid("cannot start '{}': {}", command[0], errno_text(errno));
  return pid;
}

}  // namespace

int run_local_ranks(const std::string& count, const std::vector<std::string>& command) {
  const int size = whole_number(count).value_or(0);
  const std::optional<std::string> token = environment_variable(kTokenVariable);
  if (size < 1 || !token) throw invalid("only `stepwell launch` starts {}", kRanksCommand);
  const Signals signals({SIGUSR1, SIGUSR2});
  std::map<int, pid_t> ranks;
  for (int rank = 0; rank < size; ++rank) ranks[rank] = start_rank(rank, size, command);

  int result = 0;
  std::optional<SteadyClock::time_point> end;
  while (!ranks.empty()) {
    signals.wait(kLastWordsPatience / 10);
    while (const std::optional<int> number = signals.take()) {
      const bool to_stop = *number == SIGUSR1 || *number == SIGUSR2;
      for (const auto& [rank, pid] : ranks) kill(pid, to_stop ? *number : SIGKILL);
    }
    std::erase_if(ranks, [&](const auto& entry) {
      const std::optional<int> status = collect_child(entry.second);
      if (!status || *status == 0 || end) return status.has_value();
      result = *status;
      if (*status == kExitStopped) return true;
      end = SteadyClock::now() + kLastWordsPatience;
      write_fully(STDERR_FILENO,
                  fmt::format("@stepwell {} {{\"event\":\"exited\",\"rank\":{},\"status\":{}}}\n",
                              *token, entry.first, *status));
      return true;
    });
    if (!end || SteadyClock::now() < *end) continue;
    for (const auto& [rank, pid] : ranks) kill(pid, SIGKILL);
    break;
  }
  return result;
}

}  // namespace stepwell::launch
