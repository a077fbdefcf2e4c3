#pragma once

#include <bit>

#include "base/wire.h"
#include "storage/run/curves/event_file.h"

namespace stepwell::memory {

// What rank 0 puts with a snapshot, so that a job which goes on from it leaves no gap in storage.
struct Note {
  struct Row {
    std::int64_t step = 0;
    std::int64_t unix_ms = 0;
    std::map<std::string, std::uint64_t> bits;
  };

  std::int64_t saved_step = 0;  // of the newest save that was begun
  Duration unsaved{0};          // the time trained since
  std::vector<Row> rows{};

  void set_points(const std::vector<CurveRow>& points) {
    for (const CurveRow& point : points) {
      Row& row = rows.emplace_back(Row{point.step, point.unix_ms});
      for (const auto& [name, value] : point.values) {
        row.bits[name] = std::bit_cast<std::uint64_t>(value);
      }
    }
  }

  [[nodiscard]] std::vector<CurveRow> points_up_to(std::int64_t step) const {
    std::vector<CurveRow> points;
    for (const Row& row : rows) {
      if (row.step > step) continue;
      CurveRow& point = points.emplace_back(CurveRow{row.step, row.unix_ms});
      for (const auto& [name, bits] : row.bits) point.values[name] = std::bit_cast<double>(bits);
    }
    return points;
  }
};
STEPWELL_WIRE_FIELDS(Note::Row, it.step, it.unix_ms, it.bits)
STEPWELL_WIRE_FIELDS(Note, it.saved_step, it.unsaved, it.rows)

}  // namespace stepwell::memory
