#pragma once

#include <stepwell/keep.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tools/config/yaml.h"

namespace stepwell::sweep {

inline constexpr int kMaxTrials = 10'000;

struct SweptValue {
  std::string text;  // a scalar as it was written; a list as JSON
  std::string yaml;
  bool from_file = false;
};

// Spells YAML's `False` and `.5` as JSON does, so that no program takes them for text.
[[nodiscard]] std::string as_param(const std::string& text);

// A JSON object, in which values that are spelled as JSON numbers, lists or booleans are those.
[[nodiscard]] std::string params_to_json(const Settings& params);

// One trial's values, by dotted key.
using SweepPoint = std::map<std::string, SweptValue>;

// What a config's `sweep` says. Every refusal is kInvalid, and names the place.
class SweepSpace {
 public:
  void add_document(const config::YamlNode& root, const std::string& source);

  // Takes `sweep=...` or `sweep.KEY=...`, and returns false for any other word.
  bool add_override(const std::string& word);

  // Every combination, the last key varying fastest.
  [[nodiscard]] std::vector<SweepPoint> grid() const;

  // `count` different points, or the whole of a smaller grid. A larger count adds to the same ones.
  [[nodiscard]] std::vector<SweepPoint> sample(int count, int seed) const;

 private:
  struct Axis {
    enum class Kind { kChoice, kRange, kUniform, kLogUniform };

    std::string key;
    Kind kind = Kind::kChoice;
    std::vector<SweepPoint> choices{};  // a map among the values sets several keys
    double low = 0;
    double high = 0;

    [[nodiscard]] double size() const;  // infinite unless it can be counted
    [[nodiscard]] SweepPoint at(std::uint64_t index) const;
    [[nodiscard]] SweepPoint draw(std::uint64_t bits) const;
  };
  struct Source {
    std::string name;
    bool is_file = false;

    [[nodiscard]] std::string place(const config::YamlNode& node) const;
  };

  void add(const std::string& key, const config::YamlNode& node, const Source& source);
  [[nodiscard]] static std::optional<Axis> read_interval(const std::string& key,
                                                         const config::YamlNode& node,
                                                         const Source& source);
  [[nodiscard]] double size() const;

  std::vector<Axis> axes_;
};

}  // namespace stepwell::sweep
