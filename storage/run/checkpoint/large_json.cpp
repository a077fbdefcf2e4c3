#include "storage/run/checkpoint/large_json.h"

#include "base/error.h"
#include "base/json.h"

namespace stepwell {

LargeJson::LargeJson(std::string text, ErrorCode code, std::string_view what) {
  // Or the parser would make a padded copy, and keep it.
  text.reserve(text.size() + simdjson::SIMDJSON_PADDING);
  simdjson::error_code error = parser_.allocate(text.size(), kMaxJsonDepth + 1);
  if (error == simdjson::SUCCESS) error = parser_.parse(text).get(root_);
  if (error == simdjson::SUCCESS) return;
  // That says nothing about the text.
  if (error == simdjson::MEMALLOC) throw std::bad_alloc();
  if (error == simdjson::DEPTH_ERROR) {
    throw make_error(code, "{} nests deeper than {} levels", what, kMaxJsonDepth);
  }
  throw make_error(code, "{} is not valid JSON ({})", what, simdjson::error_message(error));
}

std::optional<JsonView> find_field(JsonView parent, std::string_view key) {
  JsonView found;
  if (parent.at_key(key).get(found) != simdjson::SUCCESS) return std::nullopt;
  return found;
}

std::optional<std::int64_t> as_count(JsonView value) {
  std::int64_t count = 0;
  if (value.get(count) != simdjson::SUCCESS || count < 0) return std::nullopt;
  return count;
}

}  // namespace stepwell
