// How values get into Fields. field_values.cpp reads them out.
#include "tools/config/fields.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "base/error.h"

namespace stepwell::config {
namespace {

using Kind = YamlNode::Kind;
using Keys = std::span<const std::string_view>;

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const bool same = std::tolower(static_cast<unsigned char>(letter)) == b[j - 1];
      const std::size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (same ? 0 : 1)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

// The dotted names one level below `prefix`, which is empty or ends with a dot.
std::set<std::string_view> children(Keys keys, std::string_view prefix) {
  std::set<std::string_view> names;
  for (const std::string_view key : keys) {
    if (key.starts_with(prefix)) names.insert(key.substr(0, key.find('.', prefix.size())));
  }
  return names;
}

std::string_view last_part(std::string_view key) { return key.substr(key.rfind('.') + 1); }

std::string_view nearest(Keys keys, std::string_view wrong) {
  if (last_part(wrong) == "learning_rate") return "optimizer.lr";
  std::pair<std::size_t, std::string_view> best{SIZE_MAX, ""};
  for (std::string_view name : keys) {
    for (;; name = name.substr(0, name.rfind('.'))) {
      std::size_t score = 2 * edit_distance(wrong, name);
      // The right word in the wrong section, and `batch_size` for `batch`, count as near misses.
      if (last_part(name) == last_part(wrong)) score = std::min<std::size_t>(score, 3);
      if (wrong.starts_with(std::string(name) + '_')) score = std::min<std::size_t>(score, 5);
      best = std::min(best, {score, name});
      if (name.find('.') == std::string_view::npos) break;
    }
  }
  return best.second;
}

// A shell has already unquoted a path, which may hold characters that YAML would act on.
bool is_bare_path(std::string_view key, std::string_view value) {
  const bool path = key == "run" || key.ends_with(".inputs") || key.ends_with(".labels");
  const bool quoted = value.size() > 1 && value.front() == value.back() &&
                      (value.front() == '"' || value.front() == '\'');
  return path && !quoted && value != "null";
}

}  // namespace

std::string Fields::Origin::place(int line) const {
  return overrides ? source : fmt::format("{}, line {}", source, line);
}

void Fields::add_document(std::string_view yaml, const std::string& source,
                          const std::filesystem::path& folder, Unknown unknown) {
  source_ = source;
  const YamlNode::Pointer root = parse_yaml(yaml, source);
  if (root->kind != Kind::kMap) {
    throw invalid("{} {}; a config has lines such as `run: runs/a`", source,
                  root->kind == Kind::kNull ? "is empty" : "is not a map of keys and values");
  }
  for (std::size_t i = 0; i < root->items.size(); i += 2) {
    const YamlNode& key = *root->items[i];
    add(key.text, {root->items[i + 1], {source, folder, unknown}, key.line});
  }
}

void Fields::add_override(const std::string& word) {
  const std::size_t equals = word.find('=');
  if (equals == std::string::npos || equals == 0 || equals + 1 == word.size()) {
    throw invalid(
        "'{}' is not of the form key=value; quote a value that has spaces, as in "
        "'checkpoint.every=500 steps', and write key=null for the default",
        word);
  }
  const std::string key = word.substr(0, equals);
  const std::string text = word.substr(equals + 1);
  const Origin origin{.source = fmt::format("the argument '{:.80}'", word), .overrides = true};
  add(key, {is_bare_path(key, text) ? std::make_shared<YamlNode>(YamlNode{Kind::kScalar, 1, text})
                                    : parse_yaml(text, origin.source),
            origin});
}

void Fields::add(const std::string& key, const Field& field) {
  const std::string place = field.origin.place(field.line);
  const std::string prefix = key + '.';
  const bool is_value = std::ranges::find(keys_, key) != keys_.end();
  const std::set<std::string_view> below = children(keys_, prefix);
  const YamlNode& node = *field.value;
  if (!is_value && below.empty()) {
    if (field.origin.unknown == Unknown::kIgnore || key.starts_with("sweep.")) return;
    const std::string shown = key.substr(0, 80);
    if (key.find(':') != std::string::npos) {
      throw invalid("{}: unknown key '{}'; YAML needs a space after the colon", place, shown);
    }
    throw invalid("{}: unknown key '{}'; did you mean '{}'?", place, shown, nearest(keys_, shown));
  }
  if (node.kind == Kind::kNull) {
    if (!field.origin.overrides) return;
    std::erase_if(fields_, [&](const auto& set) {
      return set.first == key || set.first.starts_with(prefix);
    });
  } else if (is_value) {
    if (has(key) && !field.origin.overrides) {
      throw invalid("{}: duplicate key '{}', first set on line {}; keep one of them", place, key,
                    fields_.at(key).line);
    }
    fields_[key] = field;
  } else if (node.kind == Kind::kMap) {
    for (std::size_t i = 0; i < node.items.size(); i += 2) {
      add(prefix + node.items[i]->text, {node.items[i + 1], field.origin, node.items[i]->line});
    }
  } else {
    throw invalid("{}: {} is a section, not a value; set {}", place, key, fmt::join(below, ", "));
  }
}

bool Fields::overridden(const std::string& key) const {
  return has(key) && fields_.at(key).origin.overrides;
}

Error Fields::error(const std::string& key, std::string_view what) const {
  const auto found = fields_.find(key);
  return invalid("{}: {} {}",
                 found == fields_.end() ? source_ : found->second.origin.place(found->second.line),
                 key, what);
}

}  // namespace stepwell::config
