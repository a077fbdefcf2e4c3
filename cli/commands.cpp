#include "cli/commands.h"

#include "base/error.h"
#include "base/words.h"

namespace stepwell::cli {

std::vector<Command> all_commands() {
  return {train_command(),  eval_command(),   launch_command(),   sweep_command(),
          best_command(),   watch_command(),  ls_command(),       status_command(),
          report_command(), verify_command(), export_command(),   gc_command(),
          cp_command(),     doctor_command(), build_mpi_command()};
}

Parameter run_parameter() {
  return {Kind::kPositional, "RUN", "A folder, s3://bucket/prefix or gs://bucket/prefix"};
}

Parameter json_parameter() { return {Kind::kFlag, "--json", "Print JSON, for programs"}; }

std::string Arguments::text(const std::string& name, const std::string& fallback) const {
  const std::vector<std::string> values = all(name);
  return values.empty() ? fallback : values.back();
}

std::vector<std::string> Arguments::all(const std::string& name) const {
  return has(name) ? given.at(name) : std::vector<std::string>();
}

std::optional<int> Arguments::integer(const std::string& name, int min, int max) const {
  if (!has(name)) return std::nullopt;
  const std::string value = text(name);
  const std::optional<int> number = whole_number(value);
  if (!number || *number < min || *number > max) {
    throw invalid("{} needs a whole number from {} to {}, not '{}'", name, min, max, value);
  }
  return number;
}

std::optional<Duration> Arguments::duration(const std::string& name) const {
  if (!has(name)) return std::nullopt;
  try {
    return parse_duration(text(name));
  } catch (const Error& error) {
    throw invalid("{}: {}", name, error.what());
  }
}

}  // namespace stepwell::cli
