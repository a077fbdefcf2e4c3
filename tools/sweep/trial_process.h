#pragma once

#include <csignal>
#include <string>

#include "launch/supervisor.h"
#include "tools/sweep/messages.h"
#include "tools/sweep/score.h"

namespace stepwell::sweep {

enum class StopLevel { kNone, kAsked, kKill };

// Where on this host a trial runs.
struct SlotPlace {
  int number = 0;
  int threads = 1;
  std::string program;  // this one
};

// The command as a trial gets it: alone, whatever launcher started the sweep.
[[nodiscard]] Invocation trial_invocation(const TrialOrder& order, const std::string& run,
                                          bool run_exists, const SlotPlace& slot);

// A trial's command while it runs, and the end of what it has printed.
class TrialProcess {
 public:
  TrialProcess(const Invocation& invocation, std::string earlier_output);

  // Waits a little for output. False once the command is over.
  [[nodiscard]] bool advance(StopLevel stop);

  [[nodiscard]] int status() { return command_.child().status().value_or(128 + SIGKILL); }
  [[nodiscard]] std::string_view output() const;
  [[nodiscard]] std::uint64_t printed() const { return printed_; }
  [[nodiscard]] Score score() const { return score_.score(); }

  // The last line on standard error, which is where programs say why they failed.
  [[nodiscard]] std::string last_words() const;

 private:
  void keep(int stream, std::string_view text);

  launch::Supervisor command_;
  std::string output_;
  std::string errors_;
  std::uint64_t printed_ = 0;
  ScoreReader score_;
};

}  // namespace stepwell::sweep
