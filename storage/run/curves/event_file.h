#pragma once

#include <stepwell/keep.h>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

// The bytes of TensorBoard's event files, as far as scalars need them.
namespace stepwell {

inline constexpr std::size_t kRecordHead = 12;  // the length and its checksum
inline constexpr std::size_t kRecordTail = 4;

// The points that some curves have at one step.
struct CurveRow {
  std::int64_t step = 0;
  std::int64_t unix_ms = 0;
  Metrics values;
};

using CurveTable = std::map<std::int64_t, CurveRow>;  // by step

// Where both have a value, `row`'s wins.
void merge_row(CurveTable& table, CurveRow row);

void append_record(std::string& file, std::string_view event);

void append_file_version(std::string& file, std::int64_t unix_ms);

// Tells a reader to drop the points that it has from `step` on.
void append_restart(std::string& file, std::int64_t unix_ms, std::int64_t step);

void append_row(std::string& file, const CurveRow& row);

// Takes any bytes, and stops at the first record that is torn or damaged.
[[nodiscard]] std::vector<CurveRow> decode_rows(std::string_view file);

}  // namespace stepwell
