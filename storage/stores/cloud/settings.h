#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "storage/stores/cloud/encoding.h"

namespace stepwell::cloud {

// A copy of the environment, so that no thread reads it while the host program changes it.
class Variables {
 public:
  explicit Variables(Fields values) : values_(std::move(values)) {}
  [[nodiscard]] static Variables of_process();

  // Without the spaces around it; empty if unset.
  [[nodiscard]] std::string get(std::string_view name) const;

  // Throws kInvalid for a value that is neither true nor false.
  [[nodiscard]] bool is_true(std::string_view name) const;

  // `path` with the home folder in place of a leading "~".
  [[nodiscard]] std::string expand_home(const std::string& path) const;

  // False if the home folder is absent or closed to this user, as it often is in a container.
  [[nodiscard]] bool has_home() const;

 private:
  Fields values_;
};

// A config or credentials file as UTF-8 without a byte order mark, or nothing if it is absent.
// Throws kInvalid if it cannot be read or is larger than 16 MiB.
[[nodiscard]] std::optional<std::string> read_settings_file(const std::string& path);

// The same for a file that must exist because `setting` names it.
[[nodiscard]] std::string read_named_file(const std::string& path, std::string_view setting);

}  // namespace stepwell::cloud
