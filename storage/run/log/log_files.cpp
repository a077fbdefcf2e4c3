#include "storage/run/log/log_files.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "base/error.h"
#include "base/text.h"

namespace stepwell {
namespace {

constexpr std::size_t kNameDigits = 12;
constexpr std::string_view kSuffix = ".json";
constexpr std::uint64_t kReserveBytes = kMiB;

std::string entry_name(std::int64_t sequence) {
  return fmt::format("{:0{}}{}", sequence, kNameDigits, kSuffix);
}

std::vector<std::int64_t> list_entries_in(Store& store, std::string_view folder, std::int64_t after,
                                          std::size_t limit) {
  std::vector<std::int64_t> sequences;
  for (const ListItem& item : store.list(folder, {false, entry_name(after), limit})) {
    const std::string_view name = item.name;
    if (name.size() != kNameDigits + kSuffix.size() || !name.ends_with(kSuffix)) continue;
    const auto sequence = parse_integer(name.substr(0, kNameDigits));
    if (sequence && *sequence > after) sequences.push_back(*sequence);
  }
  return sequences;
}

// Noise, because zeros take no space on a file system that compresses.
std::string make_filler() {
  std::string filler(kReserveBytes, '\0');
  std::mt19937_64 noise(filler.size());
  for (std::size_t at = 0; at < filler.size(); at += sizeof(std::uint64_t)) {
    const std::uint64_t word = noise();
    std::memcpy(&filler[at], &word, sizeof word);
  }
  return filler;
}

}  // namespace

std::string entry_key(std::int64_t sequence) { return "log/" + entry_name(sequence); }

std::vector<std::int64_t> list_entries(Store& store, std::int64_t after, std::size_t limit) {
  return list_entries_in(store, "log", after, limit);
}

bool has_entries(Store& store, const std::string& run) {
  constexpr std::size_t kListed = 8;
  const std::string prefix = run.empty() ? "" : run + '/';
  // The first spares a listing, unless a purge has taken it.
  return store.size(prefix + entry_key(1)) ||
         !list_entries_in(store, prefix + "log", 0, kListed).empty();
}

Error damaged_log(const Store& store, std::string_view problem) {
  return make_error(ErrorCode::kDamaged,
                    "{}; nothing can be added to a damaged log: restore it from a backup, or build "
                    "a new run from the checkpoints with `stepwell cp --salvage {} NEW_RUN`",
                    problem, store.url(""));
}

bool outwait_absence(const Store& store, const Env& env, const std::function<bool()>& found) {
  const Duration lag = store.absence_lag();
  const Instant end = env.clock->now() + lag;
  Duration pause = std::chrono::milliseconds(10);
  while (true) {
    const Duration left = end - env.clock->now();
    if (found()) return true;
    if (left <= Duration::zero()) return false;
    env.clock->sleep(std::min(pause, left));
    pause = std::min<Duration>(pause * 2, std::chrono::seconds(2));
  }
}

void keep_reserve(Store& store) {
  if (!store.is_local()) return;
  static const std::string filler = make_filler();
  try {
    if (store.size(kReserveKey) != kReserveBytes) store.put(kReserveKey, filler);
  } catch (const Error& error) {
    // The run works without it, and the next collection tries again.
    if (error.code() == ErrorCode::kInterrupted) throw;
  }
}

void release_reserve(Store& store) {
  if (store.is_local()) store.remove({std::string(kReserveKey)});
}

}  // namespace stepwell
