#include <poll.h>
#include <stepwell/reader.h>

#include <atomic>
#include <climits>
#include <csignal>
#include <utility>

#include "base/error.h"
#include "base/lines.h"
#include "base/logger.h"
#include "base/words.h"
#include "cli/commands.h"
#include "cli/inspect/render.h"
#include "cli/output.h"
#include "launch/signals.h"
#include "launch/supervisor.h"
#include "tools/sweep/score.h"

namespace stepwell::cli {
namespace {

using namespace std::chrono_literals;

// For the command to end after a signal.
constexpr Duration kStopPatience = 10s;

class Watch {
 public:
  explicit Watch(const Arguments& arguments) : arguments_(arguments) {}

  int run() {
    if (!arguments_.command.empty()) launch::require_program(arguments_.command[0]);
    if (arguments_.has("--name") && arguments_.text("--name").empty()) {
      throw invalid("--name is empty; give a name, or leave the option out");
    }
    try {
      follow();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kInterrupted) throw;
    }
    if (failed_ > 0) log_.error("no score for {}", count_of(failed_, "checkpoint"));
    if (damaged_) log_.error("skipped what is damaged; `stepwell verify` lists it");
    if (stop_signal_ != 0) return 128 + stop_signal_;
    if (damaged_) return exit_status(ErrorCode::kDamaged);
    return failed_ > 0 ? 1 : 0;
  }

 private:
  void follow() {
    Follower follower(arguments_.text("RUN"),
                      {.reader = {.name = arguments_.text("--name"),
                                  .interrupted = [this] { return interrupted(); }},
                       .latest_only = arguments_.has("--latest"),
                       .forever = arguments_.has("--forever"),
                       .timeout = arguments_.duration("--timeout")});
    while (!interrupted()) {
      try {
        std::optional<Checkpoint> checkpoint = follower.next();
        if (!checkpoint) return;
        handle(*checkpoint);
      } catch (const Error& error) {
        if (error.code() == ErrorCode::kRetired) {
          log_.warn("skipping a checkpoint: {}", error.what());
          continue;
        }
        if (error.code() != ErrorCode::kDamaged) throw;
        log_.error("{}", error.what());
        damaged_ = true;
      }
    }
  }

  void handle(Checkpoint& checkpoint) {
    const CheckpointInfo info = checkpoint.info();
    const bool json = arguments_.has("--json");
    if (arguments_.command.empty()) {
      print_result(json ? cli::to_json(info)
                        : fmt::format("step {}: {}\n", info.step, one_line(info.path)));
      checkpoint.report({});
      return;
    }
    const std::optional<sweep::Score> score = evaluate(checkpoint);
    if (!score || !record(checkpoint, score->metrics)) return;
    if (!score->warning.empty() && std::exchange(last_warning_, score->warning) != score->warning) {
      log_.warn("step {}: {}", info.step, score->warning);
    }
    log_.info("step {}: {}", info.step,
              score->metrics.empty() ? "done" : format_metrics(score->metrics));
    if (json) print_result(cli::to_json(info, score->metrics));
    if (!arguments_.has("--name") && !score->metrics.empty() && !std::exchange(said_, true)) {
      log_.info("scores are not recorded in the run; give --name to record them");
    }
  }

  bool record(Checkpoint& checkpoint, const Metrics& metrics) {
    try {
      checkpoint.report(metrics);
      return true;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kInvalid) throw;
      fail(checkpoint, error.what());
      return false;
    }
  }

  void fail(const Checkpoint& checkpoint, const std::string& reason) {
    log_.error("step {} ({}): {}; no score is recorded", checkpoint.info().step,
               checkpoint.info().id, reason);
    ++failed_;
  }

  std::optional<sweep::Score> evaluate(Checkpoint& checkpoint) {
    const std::filesystem::path folder = checkpoint.local_folder(arguments_.has("--state"));
    if (interrupted()) return std::nullopt;
    sweep::ScoreReader reader;
    launch::Supervisor command(
        {arguments_.command,
         {{"STEPWELL_CHECKPOINT", folder},
          {"STEPWELL_CHECKPOINT_ID", checkpoint.info().id},
          {"STEPWELL_STEP", std::to_string(checkpoint.info().step)},
          {"STEPWELL_RUN", arguments_.text("RUN")}}},
        [&](int /*stream*/, std::string_view text) {
          reader.feed(text);
          pass_on(text);
        },
        {.errors = launch::Child::Errors::kShared, .wake = signals_.descriptor()});
    for (bool running = true; running;) {
      if (interrupted()) {
        command.stop(stop_signal_, signals_.take() ? 0s : kStopPatience,
                     launch::Supervisor::Reach::kGroup);
      }
      running = command.advance();
    }
    if (interrupted()) return std::nullopt;
    const int status = command.child().status().value_or(1);
    if (status == 0) return reader.score();
    fail(checkpoint,
         fmt::format("{} failed with {}", arguments_.command[0], launch::describe_status(status)));
    return std::nullopt;
  }

  // In pieces that cannot block, so that a signal is still noticed.
  void pass_on(std::string_view text) {
    // Last words go to standard error, which a full or closed pipe of results cannot block.
    if (stop_signal_ != 0) return void(write_fully(STDERR_FILENO, text));
    const bool json = arguments_.has("--json");
    pollfd target{json ? STDERR_FILENO : STDOUT_FILENO, POLLOUT, 0};
    while (!text.empty()) {
      if (poll(&target, 1, 100) > 0) {
        const std::string_view piece = text.substr(0, PIPE_BUF);
        if (json) write_fully(target.fd, piece);
        if (!json) print_result(piece);
        text.remove_prefix(piece.size());
      } else if (interrupted()) {
        return;
      }
    }
  }

  // Any thread may ask.
  bool interrupted() {
    if (stop_signal_ != 0) return true;
    if (const std::optional<int> number = signals_.take()) stop_signal_ = *number;
    return stop_signal_ != 0;
  }

  const Arguments& arguments_;
  launch::Signals signals_;
  Logger log_;
  std::atomic<int> stop_signal_ = 0;
  int failed_ = 0;
  bool damaged_ = false;
  bool said_ = false;  // that a nameless watch records nothing
  std::string last_warning_;
};

}  // namespace

Command watch_command() {
  return {
      .name = "watch",
      .summary = "Run a command on each checkpoint as it is published",
      .description =
          "CMD runs with STEPWELL_CHECKPOINT (a verified local folder, which retention leaves\n"
          "alone meanwhile), STEPWELL_STEP, STEPWELL_CHECKPOINT_ID and STEPWELL_RUN set. The\n"
          "numbers of a JSON object on its last line are the score. Without CMD, each checkpoint\n"
          "is printed. It ends when the run is complete: with 1 if CMD failed on a checkpoint,\n"
          "and with 4 if one, or the log, was damaged.",
      .parameters =
          {run_parameter(),
           {Kind::kOption, "--name", "Record scores, and carry on where this name stopped", "NAME"},
           {Kind::kFlag, "--latest", "Skip to the newest checkpoint each time"},
           {Kind::kOption, "--timeout", "Exit with 3 after so long with nothing new", "TIME"},
           {Kind::kFlag, "--forever", "Go on after the run is complete"},
           {Kind::kFlag, "--state", "Also verify and fetch the optimizer state"},
           {Kind::kFlag, "--json", "Print a JSON line a checkpoint; CMD's output goes to stderr"}},
      .examples = {"stepwell watch runs/a --name val -- python evaluate.py",
                   "stepwell watch s3://bucket/a --latest -- sh -c 'ls \"$STEPWELL_CHECKPOINT\"'",
                   "stepwell watch runs/a --json --timeout 2h"},
      .run = [](const Arguments& arguments) { return Watch(arguments).run(); },
      .takes_command = true};
}

}  // namespace stepwell::cli
