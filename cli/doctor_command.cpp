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

// What was examined.
enum class Subject { kStore, kInstallation };

std::string to_json(const Checkup& diagnosis, Subject subject) {
  using Json = nlohmann::ordered_json;
  const auto of_store = [&](const Json& value) {
    return subject == Subject::kStore ? value : Json();
  };
  Json checks = Json::array();
  for (const Checkup::Check& check : diagnosis.checks) {
    checks.push_back(
        {{"name", check.name}, {"outcome", name_of(check.outcome)}, {"detail", check.detail}});
  }
  Json ranks = Json::array();
  for (const Checkup::Rank& rank : diagnosis.ranks) {
    ranks.push_back({{"rank", ranks.size()},
                     {"host", rank.host},
                     {"sees_storage", of_store(rank.sees_storage)},
                     {"processor", rank.processor},
                     {"versions", rank.versions}});
  }
  const Json json{{"location", of_store(diagnosis.location)},
                  {"safe", !diagnosis.failure},
                  {"checks", checks},
                  {"measured", diagnosis.measured},
                  {"ranks", ranks}};
  return ascii_json(json) + "\n";
}

// One line for each stretch of ranks that are alike.
std::string describe_ranks(const std::vector<Checkup::Rank>& ranks, Subject subject) {
  std::vector<std::string> lines;
  for (const Checkup::Rank& rank : ranks) {
    const char* const sight =
        rank.sees_storage ? "can see the storage; " : "not seen to reach the storage; ";
    std::string line = fmt::format("({}): {}{}", rank.host, subject == Subject::kStore ? sight : "",
                                   rank.processor);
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

std::string to_text(const Checkup& diagnosis, Subject subject) {
  std::string text = describe_ranks(diagnosis.ranks, subject);
  std::vector<std::string> failed;
  std::size_t warnings = 0;
  bool without_gpu = false;
  for (const Checkup::Check& check : diagnosis.checks) {
    text += fmt::format("{:<8} {:<17} {}\n", name_of(check.outcome), check.name,
                        one_line(check.detail));
    if (check.outcome == CheckOutcome::kFailed) failed.push_back(check.name);
    if (check.outcome == CheckOutcome::kWarning) ++warnings;
    if (check.name == "GPU copy") without_gpu = check.outcome == CheckOutcome::kSkipped;
  }
  const std::string place = subject == Subject::kInstallation ? "this installation"
                            : diagnosis.location.empty()      ? "the location"
                                                              : one_line(diagnosis.location);
  if (diagnosis.failure) {
    text += fmt::format("\n{} is not safe for a run; failed: {}\n", place, fmt::join(failed, ", "));
  } else {
    text += fmt::format("\n{} is safe for a run{}{}\n", place, without_gpu ? " on CPUs" : "",
                        warnings > 0 ? ", with " + count_of(warnings, "warning") : "");
  }
  return text;
}

int report(const Checkup& diagnosis, Subject subject, const Arguments& arguments) {
  print_result(arguments.has("--json") ? to_json(diagnosis, subject) : to_text(diagnosis, subject));
  return diagnosis.failure ? exit_status(*diagnosis.failure) : 0;
}

int examine_installation(const Arguments& arguments, DoctorOptions options) {
  if (arguments.has("--size")) options.size = parse_size(arguments.text("--size"));
  const std::optional<Checkup> diagnosis = diagnose_installation(options);
  return diagnosis ? report(*diagnosis, Subject::kInstallation, arguments) : 0;
}

int examine_store(const Arguments& arguments, DoctorOptions options) {
  const Group group = Group::from_launcher();
  const bool leader = group.rank() == 0;
  try {
    if (arguments.has("--size")) options.size = parse_size(arguments.text("--size"));
  } catch (const Error&) {
    if (leader) throw;
    return 0;
  }
  const Checkup diagnosis = diagnose(arguments.text("URL"), group, options);
  return leader ? report(diagnosis, Subject::kStore, arguments) : 0;
}

// Other ranks exit with 0: a failure makes the launcher end rank 0, perhaps before it has printed.
int doctor(const Arguments& arguments) {
  const StopSignals signals(signals_to_clean_up_after());
  const DoctorOptions options{.interrupted = [&] { return signals.received() != 0; }};
  try {
    return arguments.has("URL") ? examine_store(arguments, options)
                                : examine_installation(arguments, options);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInterrupted) throw;
    return 128 + signals.received();
  }
}

}  // namespace

Command doctor_command() {
  return {.name = "doctor",
          .summary = "Test this installation and its GPU, or whether a store is safe for a run",
          .description =
              "Without URL: checks the launcher, MPI, the GPU's driver, NCCL and the limits, and "
              "saves and\n"
              "restores a tensor on the GPU. With URL: tests the store and its speed in a scratch "
              "folder,\n"
              "which it removes; a live run there is not disturbed. Under a launcher it also "
              "compares the\n"
              "ranks and sums between them. Exits with 0 only if no check fails.",
          .parameters = {{Kind::kOptional, "URL", run_parameter().help},
                         {Kind::kOption, "--size",
                          "How much to write, to the store or from the GPU; 256MiB by default",
                          "BYTES"},
                         json_parameter()},
          .examples = {"stepwell doctor", "stepwell doctor s3://bucket/runs",
                       "srun stepwell doctor /scratch/runs --size 4GiB"},
          .run = doctor};
}

}  // namespace stepwell::cli
