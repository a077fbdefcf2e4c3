#pragma once

#include <simdjson.h>
#include <stepwell/error.h>

#include <optional>
#include <string>
#include <string_view>

namespace stepwell {

using JsonView = simdjson::dom::element;

// A parsed document with an item for every tensor. base/json.h would allocate for every value,
// which took half of a restore of many small tensors.
class LargeJson {
 public:
  // Throws as `parse_json` does. The text is not kept.
  LargeJson(std::string text, ErrorCode code, std::string_view what);

  // Views last as long as this object.
  [[nodiscard]] JsonView root() const { return root_; }

 private:
  simdjson::dom::parser parser_;
  JsonView root_;
};

// Nothing if `parent` is no object, or lacks the key.
[[nodiscard]] std::optional<JsonView> find_field(JsonView parent, std::string_view key);

// Nothing unless it is a whole number from 0 to 2^63 - 1.
[[nodiscard]] std::optional<std::int64_t> as_count(JsonView value);

}  // namespace stepwell
