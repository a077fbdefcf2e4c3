#include "storage/run/salvage/log_remains.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "storage/run/log/codec.h"
#include "storage/run/log/log_files.h"

namespace stepwell {
namespace {

// Throws kDamaged.
LogEntry fetch(Store& store, const Env& env, std::int64_t sequence, WithSummary with_summary) {
  env.clock->sleep(Duration::zero());  // where an interruption shows
  const std::string key = entry_key(sequence);
  const std::optional<std::string> text = store.read(key, kMaxEntryBytes);
  if (!text) throw make_error(ErrorCode::kDamaged, "{} is missing", store.url(key));
  LogEntry entry = decode_entry(*text, store.url(key), with_summary);
  if (entry.record.sequence != sequence) {
    throw make_error(ErrorCode::kDamaged, "{} holds entry {}", store.url(key),
                     entry.record.sequence);
  }
  if (!entry.record.change) {
    throw make_error(ErrorCode::kUnsupported, "{} is of the kind {}; use a newer stepwell",
                     store.url(key), entry.record.unknown_kind);
  }
  return entry;
}

// Takes from the summaries, newest first, what the entries themselves no longer tell.
void fill_from_summaries(Store& store, const Env& env, const std::vector<std::int64_t>& carriers,
                         LogRemains& remains) {
  for (const std::int64_t sequence : std::views::reverse(carriers)) {
    if (!remains.last_loss(0, sequence)) return;
    std::optional<Summary> summary;
    try {
      summary = fetch(store, env, sequence, WithSummary::kYes).summary;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDamaged) throw;
      remains.problems.emplace_back(error.what());
    }
    if (!summary) continue;
    if (summary->state) {
      remains.base = std::move(*summary->state);
      return;
    }
    for (const LogRecord& record : summary->records) {
      remains.records.try_emplace(record.sequence, record);
    }
  }
}

}  // namespace

std::optional<std::int64_t> LogRemains::last_loss(std::int64_t after, std::int64_t before) const {
  std::int64_t candidate = std::min(before - 1, may_lack_tail ? end + 1 : end);
  auto known = std::make_reverse_iterator(records.upper_bound(candidate));
  const std::int64_t floor = std::max(after, base.sequence);
  for (; candidate > floor && known != records.rend() && known->first == candidate; ++known) {
    --candidate;
  }
  return candidate > floor ? std::optional(candidate) : std::nullopt;
}

std::string most_common(const std::map<std::string, std::int64_t>& counts) {
  const auto found = std::ranges::max_element(counts, {}, [](const auto& it) { return it.second; });
  return found == counts.end() ? "" : found->first;
}

LogRemains read_log_remains(Store& store, const Env& env) {
  LogRemains remains;
  std::vector<LogEntry> entries;
  std::map<std::string, std::int64_t> runs;
  for (const std::int64_t sequence : list_entries(store, 0, 0)) {
    if (const std::int64_t missing = sequence - remains.end - 1; missing > 0) {
      remains.problems.push_back(
          fmt::format("{} is missing{}", store.url(entry_key(remains.end + 1)),
                      missing == 1 ? "" : fmt::format(", and {} more after it", missing - 1)));
    }
    remains.end = sequence;
    try {
      entries.push_back(fetch(store, env, sequence, WithSummary::kNo));
      ++runs[entries.back().run_id];
      remains.end_checksum = entries.back().checksum;
      remains.end_latest = entries.back().latest;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDamaged) throw;
      remains.only_gaps = remains.only_gaps && !store.size(entry_key(sequence));
      remains.end_checksum.clear();
      remains.problems.emplace_back(error.what());
    }
  }
  remains.run_id = most_common(runs);
  std::vector<std::int64_t> carriers;
  for (LogEntry& entry : entries) {
    const std::int64_t sequence = entry.record.sequence;
    if (entry.run_id != remains.run_id) {
      remains.problems.push_back(store.url(entry_key(sequence)) + " belongs to another run");
      remains.only_gaps = false;
      continue;
    }
    if (entry.builds_on < sequence - 1) carriers.push_back(sequence);
    remains.records.emplace(sequence, std::move(entry.record));
  }
  fill_from_summaries(store, env, carriers, remains);
  return remains;
}

}  // namespace stepwell
