#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace stepwell::config {

inline constexpr std::size_t kMaxConfigBytes = std::size_t{1} << 20U;
inline constexpr std::size_t kMaxConfigDepth = 16;
inline constexpr std::size_t kMaxConfigValues = 100'000;  // with every alias written out

struct YamlNode {
  enum class Kind { kNull, kScalar, kList, kMap };
  using Pointer = std::shared_ptr<const YamlNode>;

  Kind kind = Kind::kNull;
  int line = 1;
  std::string text{};
  std::vector<Pointer> items{};  // a map's keys and values take turns
};

// Reads one document in UTF-8 or UTF-16, with any line ends. Throws kInvalid, naming `source` and
// the line, for bad syntax, a duplicate key or a passed limit.
[[nodiscard]] YamlNode::Pointer parse_yaml(std::string_view bytes, const std::string& source);

[[nodiscard]] std::string read_config_file(const std::filesystem::path& file);

// `text` as a YAML scalar.
[[nodiscard]] std::string yaml_quoted(std::string_view text);

}  // namespace stepwell::config
