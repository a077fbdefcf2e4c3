#pragma once

#include "storage/run/log/fields.h"
#include "storage/run/log/run_state.h"

// The JSON of changes and of the state that they add up to. Readers throw kDamaged.
namespace stepwell {

// `kind`, `time_ms` and the kind's own fields.
[[nodiscard]] Json record_to_json(const entry::Change& change, std::int64_t unix_ms);
[[nodiscard]] LogRecord record_from_json(const Fields& fields, std::int64_t sequence);

[[nodiscard]] Json encode_process(const entry::Process& process);
[[nodiscard]] entry::Process decode_process(const Fields& fields);

// Neither holds the run's id or the sequence: the entry around a summary has them.
[[nodiscard]] std::string state_to_text(const RunState& state);
[[nodiscard]] RunState state_from_json(const Fields& fields, std::int64_t sequence);

}  // namespace stepwell
