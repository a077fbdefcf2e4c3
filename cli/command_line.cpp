// The only file that includes CLI11, which is slow to compile.
#include <fmt/format.h>
#include <unistd.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>

#include "base/error.h"
#include "base/lines.h"
#include "base/logger.h"
#include "cli/commands.h"
#include "cli/output.h"

namespace stepwell::cli {
namespace {

bool is_positional(const Parameter& parameter) {
  return parameter.kind == Kind::kPositional || parameter.kind == Kind::kOptional ||
         parameter.kind == Kind::kPositionals;
}

std::string overview(const std::vector<Command>& commands) {
  std::string text =
      "stepwell coordinates data-parallel training and keeps its checkpoints trustworthy.\n\n"
      "Usage: stepwell COMMAND [OPTIONS]\n\nCommands:\n";
  for (const Command& command : commands) {
    text += fmt::format("  {:<8}{}\n", command.name, command.summary);
  }
  return text +
         "\nOptions:\n"
         "  -h, --help  Show this; `stepwell COMMAND --help` explains one command\n"
         "  --version   Show the version\n"
         "\nExamples:\n"
         "  stepwell launch -n 4 -- stepwell train config.yaml\n"
         "  stepwell watch runs/a --name val -- python evaluate.py\n"
         "  stepwell export runs/a model --step best\n"
         "\nExit status: 0 done; 1 failed; 2 bad usage, config or data; 3 nothing to read;\n"
         "4 damaged; 5 the run belongs to another job; 75 stopped on request, and resumable.\n";
}

std::string usage(const Command& command) {
  std::string text = "stepwell " + command.name;
  for (const Parameter& parameter : command.parameters) {
    if (parameter.kind == Kind::kPositional) text += " " + parameter.name;
    if (parameter.kind == Kind::kOptional) text += fmt::format(" [{}]", parameter.name);
    if (parameter.kind == Kind::kPositionals) text += fmt::format(" [{}...]", parameter.name);
  }
  return text + " [OPTIONS]" + (command.takes_command ? " [-- CMD...]" : "");
}

std::string help(const Command& command) {
  std::vector<std::string> labels;
  std::size_t width = 0;
  for (const Parameter& parameter : command.parameters) {
    labels.push_back(parameter.name + " " + parameter.value_name);
    width = std::max(width, labels.back().size());
  }
  std::string text = fmt::format("{}.\n\nUsage: {}\n\n", command.summary, usage(command));
  if (!command.description.empty()) text += command.description + "\n\n";
  for (std::size_t i = 0; i < labels.size(); ++i) {
    text += fmt::format("  {:<{}}  {}\n", labels[i], width, command.parameters[i].help);
  }
  text += "\nExamples:\n";
  for (const std::string& example : command.examples) text += "  " + example + "\n";
  return text;
}

// Moves out the words that are not the command's own. Only whole names count, so that mpirun's
// `-npernode` is not read as `-n pernode`.
std::vector<std::string> take_unknown(const Command& command, std::vector<std::string>& words) {
  std::vector<std::string> own;
  std::vector<std::string> unknown;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    const auto match = std::ranges::find_if(command.parameters, [&](const Parameter& parameter) {
      const bool glued_number = parameter.name.size() == 2 && word.size() > 2 &&
                                word.starts_with(parameter.name) &&
                                word.find_first_not_of("0123456789", 2) == std::string::npos;
      return word == parameter.name || word.starts_with(parameter.name + "=") || glued_number;
    });
    const bool known = match != command.parameters.end();
    (known || word == "-h" || word == "--help" ? own : unknown).push_back(word);
    if (known && match->kind != Kind::kFlag && word == match->name && i + 1 < words.size()) {
      own.push_back(words[++i]);
    }
  }
  words = std::move(own);
  return unknown;
}

CLI::Option* declare(CLI::App& app, const Parameter& parameter, std::size_t index) {
  if (parameter.kind == Kind::kFlag) return app.add_flag(parameter.name)->disable_flag_override();
  // CLI11 refuses a name such as "key=value".
  const std::string name = is_positional(parameter) ? fmt::format("p{}", index) : parameter.name;
  CLI::Option* option = app.add_option(name);
  if (parameter.kind == Kind::kOptions) option->take_all();
  if (parameter.kind == Kind::kPositionals) option->expected(0, -1)->allow_extra_args()->take_all();
  return option;
}

// Nothing if the user asked for help.
std::optional<Arguments> parse(const Command& command, std::vector<std::string> words) {
  const auto misuse = [&](const std::string& what) {
    return invalid("{}\nUsage: {}\nSee `stepwell {} --help`.", one_line(what), usage(command),
                   command.name);
  };
  Arguments arguments;
  const auto dashes = std::ranges::find(words, "--");
  if (command.takes_command && dashes != words.end()) {
    arguments.command.assign(dashes + 1, words.end());
    if (arguments.command.empty()) throw misuse("a command must follow `--`");
    words.erase(dashes, words.end());
  }
  if (command.passes_unknown) arguments.unknown = take_unknown(command, words);

  CLI::App app;
  app.allow_extras();
  std::vector<CLI::Option*> options;
  options.reserve(command.parameters.size());
  for (const Parameter& parameter : command.parameters) {
    options.push_back(declare(app, parameter, options.size()));
  }
  std::ranges::reverse(words);
  try {
    app.parse(words);
  } catch (const CLI::CallForHelp&) {
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw misuse(error.what());
  }
  for (const std::string& extra : app.remaining()) {
    if (extra == "--") continue;
    if (extra.starts_with('-')) throw misuse(fmt::format("unknown option '{}'", extra));
    throw misuse(fmt::format("unexpected argument '{}'{}", extra,
                             command.takes_command ? "; put `--` before a command to run" : ""));
  }
  for (std::size_t i = 0; i < options.size(); ++i) {
    const Parameter& parameter = command.parameters[i];
    if (options[i]->count() > 0) {
      arguments.given[parameter.name] = options[i]->results();
    } else if (parameter.kind == Kind::kPositional) {
      throw misuse(parameter.name + " is missing");
    }
  }
  return arguments;
}

}  // namespace

int run_command_line(const std::vector<Command>& commands, std::vector<std::string> words) {
  if (words.empty()) {
    write_fully(STDERR_FILENO, "error: name a command\n\n" + overview(commands));
    return exit_status(ErrorCode::kInvalid);
  }
  if (words[0] == "help" && words.size() > 1) words = {words[1], "--help"};
  const std::string name = words[0];
  if (name == "--help" || name == "-h" || name == "help") {
    print_result(overview(commands));
    return 0;
  }
  if (name == "--version") {
    print_result(fmt::format("stepwell {}\n", version()));
    return 0;
  }
  const auto command = std::ranges::find(commands, name, &Command::name);
  if (command == commands.end()) {
    std::string names;
    for (const Command& known : commands) names += (names.empty() ? "" : ", ") + known.name;
    throw invalid("unknown command '{}'; the commands are {}", name, names);
  }
  words.erase(words.begin());
  const std::optional<Arguments> arguments = parse(*command, std::move(words));
  if (arguments) return command->run(*arguments);
  print_result(help(*command));
  return 0;
}

}  // namespace stepwell::cli
