// An input is read as an event file, and also as one event under checksums that match.
#include <algorithm>

#include "base/error.h"
#include "storage/run/curves/event_file.h"
#include "tests/fuzz/targets.h"

namespace stepwell::fuzz {
namespace {

// A job that resumes writes the rows that it has read again.
bool rewrites(std::string_view file) {
  const std::vector<CurveRow> rows = decode_rows(file);
  std::string again;
  for (const CurveRow& row : rows) append_row(again, row);
  STEPWELL_CHECK(std::ranges::equal(rows, decode_rows(again), [](const auto& a, const auto& b) {
    const auto name = &Metrics::value_type::first;
    return a.step == b.step && std::ranges::equal(a.values, b.values, {}, name, name);
  }));
  return !rows.empty();
}

}  // namespace

bool try_events(std::string_view input) {
  std::string framed;
  append_record(framed, input);
  const bool as_event = rewrites(framed);
  return rewrites(input) || as_event;
}

Seeds event_seeds() {
  const CurveRow row{300, 1'772'373'909'000, {{"loss", 0.5}, {"accuracy", 0.9}}};
  std::string file;
  append_file_version(file, row.unix_ms);
  append_restart(file, row.unix_ms, row.step);
  append_row(file, row);
  std::string record;
  append_row(record, row);
  return {file, record.substr(kRecordHead, record.size() - kRecordHead - kRecordTail)};
}

}  // namespace stepwell::fuzz
