#pragma once

#include <stepwell/reader.h>

#include "base/env.h"
#include "base/json.h"

// The pieces of what `--json` prints.
namespace stepwell::cli {

using OutputJson = nlohmann::ordered_json;

inline std::string line_of(const OutputJson& json) { return ascii_json(json) + "\n"; }

inline OutputJson text_or_null(const std::string& text) {
  return text.empty() ? OutputJson() : OutputJson(text);
}

template <typename Value>
OutputJson value_or_null(const std::optional<Value>& value) {
  return value ? OutputJson(*value) : OutputJson();
}

inline OutputJson seconds_or_null(const std::optional<Duration>& duration) {
  return duration ? OutputJson(to_seconds(*duration)) : OutputJson();
}

[[nodiscard]] OutputJson json_of(const CheckpointInfo& checkpoint);

}  // namespace stepwell::cli
