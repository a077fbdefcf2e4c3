#include <fmt/ranges.h>
#include <stepwell/run.h>

#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/lines.h"
#include "base/words.h"
#include "cli/clean_up_signals.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "tools/doctor/doctor.h"

namespace stepwell::cli {
namespace {

using CheckOutcome = Checkup::Check::Outcome;

std::uint64_t parse_size(const std::string& given) try {
  const std::uint64_t size = parse_bytes(given);
  if (size >= 1 && size <= std::uint64_t{1} << 40U) return size;
  throw invalid("'{}' is not from 1 byte to 1 TiB", given);
} catch (const Error& error) {
  throw make_error(error.code(), "--size: {}", error.what());
}

std::string_view name_of(CheckOutcome outcome) {
  // In the order of the enumeration.
  constexpr std::array kNames{"ok", "warning", "failed", "skipped"};
  return kNames.at(static_cast<std::size_t>(outcome));
}

std::string to_json(const Checkup& diagnosis) {
  using Json = nlohmann::ordered_json;
  Json checks = Json::array();
  for (const Checkup::Check& check : diagnosis.checks) {
    checks.push_back(
        {{"name", check.name}, {"outcome", name_of(check.outcome)}, {"detail", check.detail}});
  }
  Json ranks = Json::array();
  for (const Checkup::Rank& rank : diagnosis.ranks) {
    ranks.push_back({{"rank", ranks.size()},
                     {"host", rank.host},
                     {"sees_storage", rank.sees_storage},
                     {"processor", rank.processor},
                     {"versions", rank.versions}});
  }
  const Json json{{"location", diagnosis.location},
                  {"safe", !diagnosis.failure},
                  {"checks", checks},
                  {"measured", diagnosis.measured},
                  {"ranks", ranks}};
  return ascii_json(json) + "\n";
}

// One line for each stretch of ranks that are alike.
std::string describe_ranks(const std::vector<Checkup::Rank>& ranks) {
  std::vector<std::string> lines;
  for (const Checkup::Rank& rank : ranks) {
    std::string line =
        fmt::format("({}): {} the storage; {}", rank.host,
                    rank.sees_storage ? "can see" : "not seen to reach", rank.processor);
    for (const auto& [name, value] : rank.versions) line += fmt::format("; {} {}", name, value);
    lines.push_back(one_line(line));
  }
  std::string text;
  for (std::size_t first = 0, end = 0; first < lines.size(); first = end) {
    while (end < lines.size() && lines[end] == lines[first]) ++end;
    text += end - first == 1 ? fmt::format("rank {} {}\n", first, lines[first])
                             : fmt::format("ranks {}-{} {}\n", first, end - 1, lines[first]);
  }
  return text.empty() ? "" : text + "\n";
}

std::string to_text(const Checkup& diagnosis) {
  std::string text = describe_ranks(diagnosis.ranks);
  std::vector<std::string> failed;
  std::size_t warnings = 0;
  for (const Checkup::Check& check : diagnosis.checks) {
    text += fmt::format("{:<8} {:<17} {}\n", name_of(check.outcome), check.name,
                        one_line(check.detail));
    if (check.outcome == CheckOutcome::kFailed) failed.push_back(check.name);
    if (check.outcome == CheckOutcome::kWarning) ++warnings;
  }
  const std::string place =
      diagnosis.location.empty() ? "the location" : one_line(diagnosis.location);
  if (diagnosis.failure) {
    text += fmt::format("\n{} is not safe for a run; failed: {}\n", place, fmt::join(failed, ", "));
  } else {
    text += fmt::format("\n{} is safe for a run{}\n", place,
                        warnings > 0 ? ", with " + count_of(warnings, "warning") : "");
  }
  return text;
}

int doctor(const Arguments& arguments) {
  const StopSignals signals(signals_to_clean_up_after());
  const Group group = Group::from_launcher();
  // A rank that exits with a failure makes the launcher end rank 0, perhaps before it has printed.
  const bool leader = group.rank() == 0;
  DoctorOptions options{.interrupted = [&] { return signals.received() != 0; }};
  try {
    if (arguments.has("--size")) options.size = parse_size(arguments.text("--size"));
  } catch (const Error&) {
    if (leader) throw;
    return 0;
  }
  try {
    const Checkup diagnosis = diagnose(arguments.text("URL"), group, options);
    if (!leader) return 0;
    print_result(arguments.has("--json") ? to_json(diagnosis) : to_text(diagnosis));
    return diagnosis.failure ? exit_status(*diagnosis.failure) : 0;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInterrupted) throw;
    return 128 + signals.received();
  }
}

}  // namespace

Command doctor_command() {
  return {.name = "doctor",
          .summary = "Test whether a store is safe for a run, and how fast it is",
          .description =
              "Works in a scratch folder below URL and removes it; a live run there is not "
              "disturbed. Under\n"
              "mpirun or srun it also compares the ranks and times an allreduce. Exits with 0 only "
              "if the\n"
              "store is safe, and with 2 if it can never be.",
          .parameters = {{Kind::kPositional, "URL", run_parameter().help},
                         {Kind::kOption, "--size",
                          "How much to write to measure speed; 256MiB by default", "BYTES"},
                         json_parameter()},
          .examples = {"stepwell doctor s3://bucket/runs",
                       "srun stepwell doctor /scratch/runs --size 4GiB"},
          .run = doctor};
}

}  // namespace stepwell::cli
