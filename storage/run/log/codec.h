#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"
#include "storage/run/log/run_state.h"

// The bytes of a log entry, as docs/storage-format.md describes them.
namespace stepwell {

inline constexpr std::int64_t kLogFormat = 1;
inline constexpr std::int64_t kSummaryEvery = 32;
inline constexpr std::int64_t kMaxSequence = 999'999'999'999;
inline constexpr std::uint64_t kMaxChangeBytes = 16 * kMiB;  // an entry without its summary
inline constexpr std::uint64_t kMaxEntryBytes = 256 * kMiB;

// What came before an entry: the whole state, or the records since the entry `after`.
struct Summary {
  std::optional<RunState> state;
  std::int64_t after = 0;
  std::vector<LogRecord> records;
};

struct LogEntry {
  LogRecord record;
  std::string run_id;
  std::string checksum;  // tagged
  std::string previous;  // the checksum of the entry before; empty for the first
  std::string token;
  std::string latest;          // the newest checkpoint's folder, if any
  std::int64_t builds_on = 0;  // the entry that must be read before it; 0 for none
  bool summarises_state = false;
  std::optional<Summary> summary;
};

// A state in an entry whose number is no multiple of `kSummaryEvery` is decoded in any case.
enum class WithSummary { kNo, kYes };

// Takes any bytes. Throws kDamaged or kUnsupported, and calls the entry `name` there.
[[nodiscard]] LogEntry decode_entry(std::string_view text, std::string_view name,
                                    WithSummary with_summary = WithSummary::kYes);

// The tagged checksum that `text` begins with, unchecked.
[[nodiscard]] std::string stated_checksum(std::string_view text);

struct Envelope {
  std::string run_id;
  std::int64_t sequence = 0;
  std::string previous;
  std::string token;
  std::int64_t unix_ms = 0;
  std::optional<CheckpointId> latest;
};

// An entry's JSON object, short of its checksum and summary.
[[nodiscard]] std::string encode_body(const Envelope& envelope, const entry::Change& change);

// The bytes of an entry's file. `summary` is a JSON object, or empty.
[[nodiscard]] std::string seal_entry(std::string_view body, std::string_view summary = {});

// One item of a summary's `entries`.
[[nodiscard]] std::string encode_record(const LogRecord& record);

// A summary that holds the whole state.
[[nodiscard]] std::string encode_summary(const RunState& state);

// `change` as readers will see it: times in whole milliseconds, and broken UTF-8 replaced.
// Throws kInvalid if the log cannot hold it.
[[nodiscard]] entry::Change as_logged(const entry::Change& change);

}  // namespace stepwell
