#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <csignal>
#include <ctime>

#include "base/text.h"
#include "tests/simulator/history.h"

namespace stepwell::sim {
namespace {

constexpr std::string_view kUsage =
    "Usage: simulator [--from SEED] [--count N]   play N histories, 2000 unless given\n"
    "                 [--failures N]              and stop after so many failures, or 5\n"
    "       simulator --seed SEED                 play one, and print all that happens\n";

constexpr std::uint64_t kProgressEvery = 50'000;
constexpr std::uint64_t kReplayEvery = 200;

// In this many histories, each of the following must have happened, or the pass means little.
constexpr std::uint64_t kEnoughHistories = 2000;
constexpr std::array kMustHappen{"abandons",
                                 "abandons that came too late",
                                 "audits",
                                 "claims refused",
                                 "crashes after a write",
                                 "checkpoints taken over from a peer",
                                 "crashes before a sync",
                                 "crashes before a write",
                                 "decisions that ranks agreed on",
                                 "files deleted",
                                 "freezes",
                                 "jobs fenced",
                                 "links cut",
                                 "log entries lost with the power",
                                 "log entries purged",
                                 "pins that lapsed",
                                 "publishes",
                                 "publishes that were fenced",
                                 "ranks killed",
                                 "reads",
                                 "reads that failed",
                                 "reads that found a checkpoint retired",
                                 "resumes",
                                 "retires",
                                 "retires by gc",
                                 "roll-backs",
                                 "scores",
                                 "stale answers",
                                 "stalls",
                                 "summaries",
                                 "takeovers of dead owners",
                                 "takeovers of live owners",
                                 "writers replaced",
                                 "writes that failed but landed",
                                 "writes that landed late",
                                 "writes that landed twice",
                                 "writes that were denied",
                                 "writes that were torn",
                                 "writes to a full disk",
                                 "deaths during a regroup",
                                 "deaths during a save",
                                 "deaths during a sum",
                                 "falls to a restart",
                                 "members that caught up",
                                 "members that joined",
                                 "members that left on notice",
                                 "partitions",
                                 "steps done again",
                                 "zombie generations fenced",
                                 "zombies that came back"};

volatile std::uint64_t current_seed = 0;

// For a failed STEPWELL_CHECK or a crash.
void name_seed(int /*signal*/) {
  std::array<char, 64> line{"FAILED: seed "};
  char* end = std::to_chars(line.data() + 13, &line.back(), current_seed).ptr;
  *end++ = '\n';
  if (write(STDERR_FILENO, line.data(), static_cast<std::size_t>(end - line.data())) < 0) _exit(1);
}

void name_seed_at_crash() {
  struct sigaction action{};
  action.sa_handler = name_seed;
  action.sa_flags = SA_RESETHAND;
  for (const int signal : {SIGABRT, SIGSEGV}) sigaction(signal, &action, nullptr);
}

double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

int play(std::uint64_t from, std::uint64_t count, std::uint64_t most_failures, bool tracing) {
  Scheduler scheduler;
  Totals totals;
  std::uint64_t failures = 0;
  for (std::uint64_t done = 1; done <= count; ++done) {
    const std::uint64_t seed = from + done - 1;
    current_seed = seed;
    Ending ending = play_history(seed, scheduler, totals, tracing);
    if (Totals ignored;
        done % kReplayEvery == 0 && play_history(seed, scheduler, ignored, false) != ending) {
      ending.violation = "the seed gave two different histories";
    }
    if (ending.violation) {
      fmt::print("FAILED: seed {0}: {1}\nReplay it with --seed {0}\n", seed, *ending.violation);
      if (++failures == most_failures) return 1;
    }
    if (done % kProgressEvery == 0) {
      fmt::print("seeds {} to {}: {} failed, in {:.0f} s of CPU\n", from, seed, failures,
                 cpu_seconds());
    }
  }
  if (failures > 0) return 1;
  for (const auto& [what, total] : totals.all()) fmt::print("{:>12} {}\n", total, what);
  for (const char* what : kMustHappen) {
    if (count < kEnoughHistories || totals.all().contains(what)) continue;
    fmt::print("FAILED: {} histories had no {}\n", count, what);
    return 1;
  }
  fmt::print("PASSED: seeds {} to {}, in {:.1f} s of CPU\n", from, from + count - 1, cpu_seconds());
  return 0;
}

int run(const std::vector<std::string_view>& words) {
  std::map<std::string_view, std::int64_t> options{
      {"--from", 1}, {"--count", 2000}, {"--failures", 5}, {"--seed", 0}};
  for (std::size_t i = 0; i < words.size(); i += 2) {
    const auto value = parse_integer(i + 1 < words.size() ? words[i + 1] : "");
    if (!options.contains(words[i]) || !value || *value < 1) {
      fmt::print(stderr, "{}", kUsage);
      return 2;
    }
    options[words[i]] = *value;
  }
  const auto option = [&](const char* name) { return static_cast<std::uint64_t>(options[name]); };
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  name_seed_at_crash();
  if (option("--seed") != 0) return play(option("--seed"), 1, 1, true);
  return play(option("--from"), option("--count"), option("--failures"), false);
}

}  // namespace
}  // namespace stepwell::sim

int main(int argc, char** argv) { return stepwell::sim::run({argv + 1, argv + argc}); }
