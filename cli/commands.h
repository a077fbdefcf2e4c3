#pragma once

#include <stepwell/text.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace stepwell::cli {

struct Parameter {
  enum class Kind {
    kFlag,         // --json
    kOption,       // --step N
    kOptions,      // an option that may be repeated
    kPositional,   // RUN, required
    kOptional,     // a last positional that may be left out
    kPositionals,  // key=value..., any number
  };

  Kind kind;
  std::string name;  // as typed or as help shows it: "--step", "-n" or "RUN"
  std::string help;
  std::string value_name{};  // what help calls an option's value
};

using Kind = Parameter::Kind;

// What the user typed, by Parameter::name. A bad value throws kInvalid and names its option.
struct Arguments {
  std::map<std::string, std::vector<std::string>> given;
  std::vector<std::string> command;  // what follows `--`
  std::vector<std::string> unknown;  // in order, for a command that passes them on

  [[nodiscard]] bool has(const std::string& name) const { return given.contains(name); }
  [[nodiscard]] std::string text(const std::string& name, const std::string& fallback = "") const;
  [[nodiscard]] std::vector<std::string> all(const std::string& name) const;
  [[nodiscard]] std::optional<int> integer(const std::string& name, int min, int max) const;
  [[nodiscard]] std::optional<Duration> duration(const std::string& name) const;
};

struct Command {
  std::string name;
  std::string summary;      // one line, for the list of commands
  std::string description;  // for its own help, already wrapped
  std::vector<Parameter> parameters;
  std::vector<std::string> examples;
  std::function<int(const Arguments&)> run;  // returns the exit status, or throws Error
  bool takes_command = false;                // `-- CMD...`
  bool passes_unknown = false;
};

// Parameters that several commands share.
[[nodiscard]] Parameter run_parameter();
[[nodiscard]] Parameter json_parameter();

[[nodiscard]] Command train_command();
[[nodiscard]] Command eval_command();
[[nodiscard]] Command launch_command();
[[nodiscard]] Command sweep_command();
[[nodiscard]] Command best_command();
[[nodiscard]] Command watch_command();
[[nodiscard]] Command ls_command();
[[nodiscard]] Command status_command();
[[nodiscard]] Command report_command();
[[nodiscard]] Command verify_command();
[[nodiscard]] Command export_command();
[[nodiscard]] Command gc_command();
[[nodiscard]] Command cp_command();
[[nodiscard]] Command doctor_command();
[[nodiscard]] Command build_mpi_command();

// In the order that help lists them. Results go out through print_result (cli/output.h).
[[nodiscard]] std::vector<Command> all_commands();

// Runs the command that `words` name, or prints help or the version. Returns the exit status.
// Bad usage throws kInvalid.
[[nodiscard]] int run_command_line(const std::vector<Command>& commands,
                                   std::vector<std::string> words);

}  // namespace stepwell::cli
