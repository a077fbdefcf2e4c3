#pragma once

#include <bit>

#include "base/wire.h"
#include "storage/run/curves/event_file.h"

namespace stepwell::memory {

// Metrics as the wire takes them.
using MetricBits = std::map<std::string, std::uint64_t>;

inline MetricBits bits_of(const Metrics& metrics) {
  MetricBits bits;
  for (const auto& [name, value] : metrics) bits[name] = std::bit_cast<std::uint64_t>(value);
  return bits;
}

inline void set_from_bits(Metrics& metrics, const MetricBits& bits) {
  for (const auto& [name, value] : bits) metrics[name] = std::bit_cast<double>(value);
}

// What rank 0 puts with a snapshot, so that a job which goes on from it leaves no gap in storage.
struct Note {
  struct Row {
    std::int64_t step = 0;
    std::int64_t unix_ms = 0;
    MetricBits bits;
  };

  std::int64_t saved_step = 0;  // of the newest save that was begun
  Duration unsaved{0};          // the time trained since
  MetricBits metrics{};         // for the next checkpoint
  std::vector<Row> rows{};

  void set_points(const std::vector<CurveRow>& points) {
    for (const CurveRow& point : points) {
      rows.push_back({point.step, point.unix_ms, bits_of(point.values)});
    }
  }

  [[nodiscard]] std::vector<CurveRow> points_up_to(std::int64_t step) const {
    std::vector<CurveRow> points;
    for (const Row& row : rows) {
      if (row.step > step) continue;
      set_from_bits(points.emplace_back(CurveRow{row.step, row.unix_ms}).values, row.bits);
    }
    return points;
  }
};
STEPWELL_WIRE_FIELDS(Note::Row, it.step, it.unix_ms, it.bits)
STEPWELL_WIRE_FIELDS(Note, it.saved_step, it.unsaved, it.metrics, it.rows)

}  // namespace stepwell::memory
