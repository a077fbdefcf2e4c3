#pragma once

#include <functional>

#include "launch/child.h"

namespace stepwell::launch {

// Sees one command through: passes its output on, asks it to stop, and kills it if it does not.
class Supervisor {
 public:
  // `stream` is STDOUT_FILENO or STDERR_FILENO.
  using Sink = std::function<void(int stream, std::string_view text)>;

  struct Options {
    Child::Errors errors = Child::Errors::kPiped;
    Child::Input input = Child::Input::kNone;
    // For output that is still on its way when the command ends, as through `tee`.
    Duration drain = std::chrono::seconds(1);
    int wake = -1;  // a descriptor that cuts a wait short when it can be read
  };

  enum class Reach {
    kGroup,         // all at once; the command's end is the end of all
    kCommandFirst,  // the rest of the group, such as its data loaders, only once it has ended
  };

  // Throws kInvalid if the command cannot be started.
  Supervisor(const Invocation& invocation, Sink sink, Options options)
      : child_(invocation, options.errors, options.input),
        sink_(std::move(sink)),
        options_(options) {}

  // Waits a little for output. False once the command is over, or has been killed.
  [[nodiscard]] bool advance();

  // Sends `signal`, and kills the group after `patience`. Later calls can only shorten that.
  void stop(int signal, Duration patience, Reach reach);

  [[nodiscard]] Child& child() { return child_; }

 private:
  struct Stop {
    int signal;
    Reach reach;
    SteadyClock::time_point deadline;
  };

  Child child_;
  Sink sink_;
  Options options_;
  std::optional<Stop> stop_;
  std::optional<SteadyClock::time_point> ended_;
};

// What a short command prints on both streams. Throws if it fails or outlasts `limit`.
[[nodiscard]] std::string capture_output(const std::vector<std::string>& words, Duration limit);

}  // namespace stepwell::launch
