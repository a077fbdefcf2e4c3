#include <fcntl.h>
#include <unistd.h>

#include <csignal>

#include "base/error.h"
#include "base/lines.h"
#include "base/logger.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "launch/elastic/agent.h"
#include "launch/local_ranks.h"
#include "launch/memory/keeper.h"

namespace {

// A file of a run must never be opened as descriptor 1 or 2 and receive our messages. Writes to the
// read-only stand-in fail, as they would have.
void fill_closed_descriptors() {
  for (int descriptor = 0; descriptor <= STDERR_FILENO; ++descriptor) {
    if (fcntl(descriptor, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

// Makes these failures errors of the write. Unlike SIG_IGN, a handler is not passed on to children.
void survive_failed_writes() {
  struct sigaction action{};
  action.sa_handler = [](int) {};
  action.sa_flags = SA_RESTART;
  sigaction(SIGPIPE, &action, nullptr);
  sigaction(SIGXFSZ, &action, nullptr);
}

}  // namespace

int main(int argc, char** argv) {
  fill_closed_descriptors();
  survive_failed_writes();
  try {
    if (argc == 3 && argv[1] == stepwell::launch::kAgentCommand) {
      return stepwell::launch::run_agent(argv[2]);
    }
    if (argc == 3 && argv[1] == stepwell::launch::kKeeperCommand) {
      stepwell::launch::run_keeper(argv[2]);
    }
    if (argc > 3 && argv[1] == stepwell::launch::kRanksCommand) {
      return stepwell::launch::run_local_ranks(argv[2], {argv + 3, argv + argc});
    }
    return stepwell::cli::run_command_line(stepwell::cli::all_commands(), {argv + 1, argv + argc});
  } catch (const stepwell::cli::OutputClosed&) {
    return 128 + SIGPIPE;
  } catch (...) {
    const stepwell::Error error = stepwell::current_error();
    const std::string line = "error: " + stepwell::as_message(error.what()) + "\n";
    if (!error.logged()) stepwell::write_fully(STDERR_FILENO, line);
    return stepwell::exit_status(error.code());
  }
}
