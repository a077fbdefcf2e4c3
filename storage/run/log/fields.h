#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "base/checkpoint_id.h"
#include "base/json.h"

namespace stepwell {

// Checked access to a JSON object from storage. A field that is absent or null reads as empty or
// zero unless it must name something; one of another type or out of range throws kDamaged.
class Fields {
 public:
  static constexpr std::int64_t kLargest = std::int64_t{1} << 62;

  explicit Fields(const Json& object);

  [[nodiscard]] bool has(const char* key) const { return find(key) != nullptr; }
  [[nodiscard]] Fields object(const char* key) const;
  [[nodiscard]] const Json::array_t& array(const char* key) const;
  [[nodiscard]] bool flag(const char* key) const;
  [[nodiscard]] std::int64_t integer(const char* key, std::int64_t low = 0,
                                     std::int64_t high = kLargest) const;
  [[nodiscard]] int small_integer(const char* key) const;
  [[nodiscard]] Duration milliseconds(const char* key) const;
  [[nodiscard]] std::string text(const char* key) const;
  [[nodiscard]] std::vector<std::string> texts(const char* key) const;
  [[nodiscard]] Settings settings(const char* key) const;
  [[nodiscard]] Metrics metrics(const char* key) const;

  // Text that is not empty.
  [[nodiscard]] std::string name(const char* key) const;

  // Lower-case hexadecimal digits, which makes it safe in a file name.
  [[nodiscard]] std::string token(const char* key, std::size_t fewest, std::size_t most) const;

  [[nodiscard]] CheckpointId id(const char* key) const;
  [[nodiscard]] std::vector<CheckpointId> ids(const char* key) const;

  [[noreturn]] static void refuse(const char* key);

 private:
  [[nodiscard]] const Json* find(const char* key) const;

  const Json::object_t* object_;
};

// Rounded up, and cut to what Fields::milliseconds accepts.
[[nodiscard]] std::int64_t to_milliseconds(Duration duration);

}  // namespace stepwell
