#pragma once

#include <stepwell/error.h>
#include <stepwell/keep.h>
#include <stepwell/text.h>

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/quantities.h"
#include "tools/config/yaml.h"

namespace stepwell::config {

// What a number may be.
struct Range {
  bool (*contains)(double);
  std::string_view words;
};

// A config's values by dotted key, each with the place it came from. Every refusal is kInvalid and
// names that place. A getter leaves its target alone if the key is not set, and notes the result.
class Fields {
 public:
  enum class Unknown { kRefuse, kIgnore };

  // `keys` lists all that may be set, and must outlive this object.
  explicit Fields(std::span<const std::string_view> keys) : keys_(keys) {}

  // Relative paths in the document start at `folder`.
  void add_document(std::string_view yaml, const std::string& source,
                    const std::filesystem::path& folder, Unknown unknown = Unknown::kRefuse);

  // `key=value`. A map is merged into its section, and null unsets a key or a whole section.
  void add_override(const std::string& word);

  [[nodiscard]] bool has(const std::string& key) const { return fields_.contains(key); }
  [[nodiscard]] bool overridden(const std::string& key) const;

  // Whether the key is set to this word, in any letter case.
  [[nodiscard]] bool is(const std::string& key, std::string_view word);

  template <typename Integer>
  void integer(const std::string& key, Integer& target, std::int64_t min, std::int64_t max) {
    target = static_cast<Integer>(read_integer(key, static_cast<std::int64_t>(target), min, max));
  }
  void integers(const std::string& key, std::vector<std::int64_t>& target, std::int64_t min,
                std::int64_t max);
  void number(const std::string& key, double& target, Range range);
  void numbers(const std::string& key, std::initializer_list<double*> targets, Range range);
  void flag(const std::string& key, bool& target);
  void text(const std::string& key, std::string& target);
  void texts(const std::string& key, std::vector<std::string>& target);
  void duration(const std::string& key, Duration& target, Duration min);
  void bytes(const std::string& key, std::uint64_t& target);
  void length(const std::string& key, Length& target, bool allow_time = false);

  // One of `choices`; the first if the key is not set.
  std::string_view choice(const std::string& key, std::initializer_list<std::string_view> choices);

  // Both expand `~`. A path becomes absolute; a location may be a URL, and is not noted.
  void path(const std::string& key, std::filesystem::path& target);
  [[nodiscard]] std::string location(const std::string& key) const;

  // "config.yaml, line 3: KEY `what`".
  [[nodiscard]] Error error(const std::string& key, std::string_view what) const;

  // What the getters gave, as YAML values in one spelling.
  [[nodiscard]] const Settings& resolved() const { return resolved_; }

 private:
  struct Origin {
    std::string source;
    std::filesystem::path folder{};
    Unknown unknown = Unknown::kRefuse;
    bool overrides = false;

    [[nodiscard]] std::string place(int line) const;
  };
  struct Field {
    YamlNode::Pointer value;
    Origin origin;
    int line = 0;
  };

  void add(const std::string& key, const Field& field);
  [[nodiscard]] Error wrong(const std::string& key, const YamlNode& value,
                            std::string_view need) const;
  [[nodiscard]] const YamlNode& value(const std::string& key) const {
    return *fields_.at(key).value;
  }
  [[nodiscard]] std::vector<YamlNode::Pointer> items(const std::string& key) const;
  [[nodiscard]] std::string to_text(const std::string& key, const YamlNode& node) const;
  [[nodiscard]] double to_number(const std::string& key, const YamlNode& node, Range range) const;
  [[nodiscard]] std::int64_t to_integer(const std::string& key, const YamlNode& node,
                                        std::int64_t min, std::int64_t max) const;
  std::int64_t read_integer(const std::string& key, std::int64_t fallback, std::int64_t min,
                            std::int64_t max);

  std::span<const std::string_view> keys_;
  std::string source_;
  std::map<std::string, Field> fields_;
  Settings resolved_;
};

}  // namespace stepwell::config
