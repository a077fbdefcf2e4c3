#include <fmt/format.h>
#include <stepwell/run.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/lines.h"
#include "base/words.h"
#include "cli/clean_up_signals.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "tools/copy/copy.h"

namespace stepwell::cli {
namespace {

using Cause = CopyResult::Left::Cause;

// In the order of the enumeration.
constexpr std::array kCauseNames{"damaged", "retired", "unpublished", "out_of_order"};

std::string to_json(const CopyResult& result) {
  using Json = nlohmann::ordered_json;
  Json left = Json::array();
  for (const CopyResult::Left& it : result.left) {
    const char* cause = kCauseNames.at(static_cast<std::size_t>(it.cause));
    left.push_back({{"id", it.id}, {"cause", cause}, {"message", it.message}});
  }
  const Json json{{"source", result.source}, {"destination", result.destination},
                  {"copied", result.copied}, {"present", result.present},
                  {"bytes", result.bytes},   {"left", left}};
  return ascii_json(json) + "\n";
}

std::string to_text(const CopyResult& result, bool salvage) {
  std::string text;
  if (salvage) {
    for (const std::string& id : result.copied) text += fmt::format("kept {}\n", id);
  }
  for (const CopyResult::Left& it : result.left) {
    text += fmt::format("left {}{}: {}\n", it.id, it.cause == Cause::kDamaged ? " (damaged)" : "",
                        one_line(it.message));
  }
  text += fmt::format("copied {} ({}) to {}", count_of(result.copied.size(), "checkpoint"),
                      format_bytes(result.bytes), one_line(result.destination));
  if (result.present > 0) text += fmt::format("; {} copied before", result.present);
  if (!result.left.empty()) text += fmt::format("; {} left", result.left.size());
  return text + "\n";
}

int status_of(const CopyResult& result) {
  const auto any = [&](Cause cause) {
    return std::ranges::count(result.left, cause, &CopyResult::Left::cause) > 0;
  };
  if (any(Cause::kDamaged)) return exit_status(ErrorCode::kDamaged);
  if (any(Cause::kOutOfOrder)) return exit_status(ErrorCode::kFailed);
  return result.copied.empty() && result.present == 0 ? exit_status(ErrorCode::kRetired) : 0;
}

void show(Progress& bar, const CopyProgress& now, std::chrono::duration<double> spent) {
  // Each byte is written once and read back once.
  const std::uint64_t bytes = (now.written_bytes + now.checked_bytes) / 2;
  if (bytes == 0 || !bar.due()) return;
  const double done =
      std::min(1.0, static_cast<double>(bytes) / static_cast<double>(now.total_bytes));
  const auto left =
      std::min<std::chrono::duration<double>>(spent * (1 - done) / done, std::chrono::years(100));
  bar.show(fmt::format(
               "step {}: {} of {}, {}/s, {} left", now.step, format_bytes(bytes),
               format_bytes(now.total_bytes),
               format_bytes(static_cast<std::uint64_t>(static_cast<double>(bytes) / spent.count())),
               format_duration(std::chrono::ceil<std::chrono::seconds>(left))),
           done);
}

int cp(const Arguments& arguments) {
  if (arguments.has("--step") && arguments.text("--step").empty()) {
    throw invalid("--step is empty; give latest, best, a step or an id");
  }
  const StopSignals signals(signals_to_clean_up_after());
  Progress bar;
  bar.start(0);
  const auto started = Progress::Clock::now();
  const CopyOptions options{
      .which = arguments.text("--step"),
      .salvage = arguments.has("--salvage"),
      .progress =
          [&](const CopyProgress& now) { show(bar, now, Progress::Clock::now() - started); },
      .interrupted = [&] { return signals.received() != 0; },
      .log = [&](LogLevel level, std::string_view text) { bar.log(level, text); }};
  try {
    const CopyResult result = copy_run(arguments.text("RUN"), arguments.text("RUN2"), options);
    bar.stop();
    print_result(arguments.has("--json") ? to_json(result) : to_text(result, options.salvage));
    return status_of(result);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInterrupted) throw;
    bar.log(LogLevel::kInfo, "interrupted; run the same command again to carry on");
    return 128 + signals.received();
  }
}

}  // namespace

Command cp_command() {
  return {
      .name = "cp",
      .summary = "Copy a run, even a live one, to any other store",
      .description =
          "Checks every byte at both ends. The copy is a full run, with the same ids and scores. "
          "Run it\n"
          "again to carry on or to bring newer checkpoints across, until a job trains in the "
          "copy.\n"
          "Exits with 4 if it had to leave a damaged checkpoint.",
      .parameters = {run_parameter(),
                     {Kind::kPositional, "RUN2", "A new location, or an earlier copy of RUN"},
                     {Kind::kOption, "--step", "Only this one: latest, best, a step or an id",
                      "WHICH"},
                     {Kind::kFlag, "--salvage", "Rebuild a run whose log is damaged or gone"},
                     json_parameter()},
      .examples = {"stepwell cp runs/a s3://bucket/a", "stepwell cp gs://bucket/a best --step best",
                   "stepwell cp --salvage runs/a runs/a-salvaged"},
      .run = cp};
}

}  // namespace stepwell::cli
