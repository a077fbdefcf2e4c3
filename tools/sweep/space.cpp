#include "tools/sweep/space.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/text.h"

namespace stepwell::sweep {
namespace {

using NodeKind = config::YamlNode::Kind;

constexpr std::string_view kSweepKey = "sweep";
constexpr int kSignificantDigits = 4;
constexpr int kDrawsPerPoint = 100;

std::string json_spelling(const config::YamlNode& node) {
  if (node.kind == NodeKind::kNull) return "null";
  if (node.kind == NodeKind::kScalar) {
    const std::string text = as_param(node.text);
    const bool bare = text.find_first_of("\"[{") == std::string::npos;
    return bare && Json::accept(text) ? text : dump_json(text);
  }
  const bool map = node.kind == NodeKind::kMap;
  std::string text;
  for (std::size_t i = 0; i < node.items.size(); ++i) {
    if (i > 0) text += map && i % 2 == 1 ? ": " : ", ";
    text += map && i % 2 == 0 ? dump_json(node.items[i]->text) : json_spelling(*node.items[i]);
  }
  return map ? '{' + text + '}' : '[' + text + ']';
}

void check_swept_key(const std::string& key, const std::string& place) {
  if (key == "run") throw invalid("{}: run names the sweep's root, and cannot be swept", place);
  if (key.empty() || key.size() > 200 || printable(key) != key ||
      key.find_first_of("={} \n") != std::string::npos) {
    throw invalid("{}: '{:.80}' cannot be a parameter's name; use one like lr, --lr or model.width",
                  place, key);
  }
}

void flatten_choice(const std::string& key, const config::YamlNode& node, const std::string& place,
                    bool from_file, SweepPoint& point) {
  if (node.kind == NodeKind::kMap && !node.items.empty()) {
    for (std::size_t i = 0; i < node.items.size(); i += 2) {
      flatten_choice(key + '.' + node.items[i]->text, *node.items[i + 1], place, from_file, point);
    }
    return;
  }
  check_swept_key(key, place);
  if (node.text.find('\0') != std::string::npos) {
    throw invalid("{}: a value of {} holds a NUL, which no command can take", place, key);
  }
  const bool scalar = node.kind == NodeKind::kScalar;
  const std::string text = scalar ? node.text : json_spelling(node);
  point[key] = {text, scalar ? config::yaml_quoted(text) : text, from_file};
}

std::optional<double> bound_of(const config::YamlNode& node) {
  std::string text(trimmed(node.text));
  std::erase(text, '_');
  const std::optional<double> number = parse_all<double>(text);
  return number && std::abs(*number) <= 1e15 ? number : std::nullopt;
}

void merge_into(SweepPoint& point, SweepPoint more) {
  point.merge(more);
  if (more.empty()) return;
  throw invalid("sweep sets {} in two places; keep one of them", more.begin()->first);
}

Json typed_param(const std::string& text) try {
  const Json value = parse_json(text, ErrorCode::kInvalid, "a parameter");
  return value.is_string() ? Json(text) : value;
} catch (const Error&) {
  return text;
}

}  // namespace

std::string params_to_json(const Settings& params) {
  Json object = Json::object();
  for (const auto& [key, text] : params) object[key] = typed_param(text);
  return ascii_json(object);
}

std::string as_param(const std::string& text) {
  if (text == "True" || text == "TRUE" || text == "False" || text == "FALSE") return to_lower(text);
  std::string number = text;
  if (text.starts_with('.') || text.starts_with("-.")) number.insert(text.find('.'), "0");
  return Json::accept(number) ? number : text;
}

std::string SweepSpace::Source::place(const config::YamlNode& node) const {
  return is_file ? fmt::format("{}, line {}", name, node.line) : name;
}

double SweepSpace::Axis::size() const {
  if (kind == Kind::kChoice) return static_cast<double>(choices.size());
  return kind == Kind::kRange ? high - low + 1 : INFINITY;
}

SweepPoint SweepSpace::Axis::at(std::uint64_t index) const {
  if (kind == Kind::kChoice) return choices[index];
  const std::string text = fmt::format("{:.0f}", low + static_cast<double>(index));
  return {{key, {text, text}}};
}

SweepPoint SweepSpace::Axis::draw(std::uint64_t bits) const {
  if (std::isfinite(size())) return at(bits % static_cast<std::uint64_t>(size()));
  const double share = static_cast<double>(bits >> 11U) * 0x1p-53;
  const double value = kind == Kind::kUniform
                           ? std::lerp(low, high, share)
                           : std::exp(std::lerp(std::log(low), std::log(high), share));
  // Rounding keeps names short, and hides the last bits in which two maths libraries differ.
  const double narrowness = std::max(std::abs(low), std::abs(high)) / (high - low);
  const int digits = kSignificantDigits + static_cast<int>(std::log10(narrowness));
  const double rounded = std::strtod(fmt::format("{:.{}g}", value, digits).c_str(), nullptr);
  const std::string text = fmt::format("{}", std::clamp(rounded, low, high));
  return {{key, {text, text}}};
}

std::optional<SweepSpace::Axis> SweepSpace::read_interval(const std::string& key,
                                                          const config::YamlNode& node,
                                                          const Source& source) {
  if (key.empty() || node.kind != NodeKind::kMap || node.items.size() != 2) return std::nullopt;
  std::string word = to_lower(node.items[0]->text);
  std::erase_if(word, [](char c) { return c == '_' || c == '-'; });
  if (word != "range" && word != "uniform" && word != "loguniform") return std::nullopt;
  const Axis::Kind kind = word == "range"     ? Axis::Kind::kRange
                          : word == "uniform" ? Axis::Kind::kUniform
                                              : Axis::Kind::kLogUniform;
  const config::YamlNode& bounds = *node.items[1];
  const bool pair = bounds.kind == NodeKind::kList && bounds.items.size() == 2;
  const double low = pair ? bound_of(*bounds.items[0]).value_or(NAN) : NAN;
  const double high = pair ? bound_of(*bounds.items[1]).value_or(NAN) : NAN;
  const bool whole = low == std::floor(low) && high == std::floor(high);
  if (kind == Axis::Kind::kRange ? whole && low <= high
                                 : low < high && (kind == Axis::Kind::kUniform || low > 0)) {
    return Axis{key, kind, {}, low, high};
  }
  throw invalid("{}: {} of {} needs two {}, the lower first, as in [1, 100]", source.place(node),
                node.items[0]->text, key,
                kind == Axis::Kind::kRange     ? "whole numbers"
                : kind == Axis::Kind::kUniform ? "numbers"
                                               : "numbers above 0");
}

void SweepSpace::add(const std::string& key, const config::YamlNode& node, const Source& source) {
  const std::string place = source.place(node);
  const std::string prefix = key.empty() ? "" : key + '.';
  if (node.kind == NodeKind::kNull && (!source.is_file || key.empty())) {
    std::erase_if(
        axes_, [&](const Axis& axis) { return axis.key == key || axis.key.starts_with(prefix); });
    return;
  }
  std::optional<Axis> axis = read_interval(key, node, source);
  if (!axis && node.kind == NodeKind::kMap) {
    for (std::size_t i = 0; i < node.items.size(); i += 2) {
      add(prefix + node.items[i]->text, *node.items[i + 1], source);
    }
    return;
  }
  if (key.empty()) throw invalid("{}: sweep must be a map, such as {{seed: [1, 2]}}", place);
  check_swept_key(key, place);
  if (!axis && (node.kind != NodeKind::kList || node.items.empty())) {
    throw invalid(
        "{}: sweep.{} must be a list of values such as [1, 2], or one of {{range: [1, 100]}}, "
        "{{uniform: [0, 1]}} and {{log_uniform: [1e-4, 0.1]}}",
        place, key);
  }
  if (!axis) {
    axis = Axis{key};
    for (const config::YamlNode::Pointer& item : node.items) {
      flatten_choice(key, *item, place, source.is_file, axis->choices.emplace_back());
    }
  }
  const auto earlier = std::ranges::find(axes_, key, &Axis::key);
  if (earlier == axes_.end()) {
    axes_.push_back(std::move(*axis));
  } else if (source.is_file) {
    throw invalid("{}: sweep sets {} twice; keep one of them", place, key);
  } else {
    *earlier = std::move(*axis);
  }
}

void SweepSpace::add_document(const config::YamlNode& root, const std::string& source) {
  for (std::size_t i = 0; root.kind == NodeKind::kMap && i < root.items.size(); i += 2) {
    const std::string key = root.items[i]->text;
    if (key != kSweepKey && !key.starts_with("sweep.")) continue;
    add(key.substr(std::min(key.size(), kSweepKey.size() + 1)), *root.items[i + 1], {source, true});
  }
}

bool SweepSpace::add_override(const std::string& word) {
  const std::size_t equals = word.find('=');
  const std::string key = word.substr(0, equals);
  if (key != kSweepKey && !key.starts_with("sweep.")) return false;
  if (equals == std::string::npos || equals + 1 == word.size()) {
    throw invalid("'{:.80}' has no values; write 'sweep.seed=[1, 2]', in quotes", word);
  }
  const Source source{fmt::format("the argument '{:.80}'", word)};
  add(key.substr(std::min(key.size(), kSweepKey.size() + 1)),
      *config::parse_yaml(word.substr(equals + 1), source.name), source);
  return true;
}

double SweepSpace::size() const {
  if (axes_.empty()) {
    throw invalid(
        "there is nothing to sweep; put `sweep: {{seed: [1, 2]}}` into the config, or add the "
        "argument 'sweep.seed=[1, 2]'");
  }
  double product = 1;
  for (const Axis& axis : axes_) product *= axis.size();
  return product;
}

std::vector<SweepPoint> SweepSpace::grid() const {
  for (const Axis& axis : axes_) {
    if (std::isfinite(axis.size())) continue;
    throw invalid("sweep.{} is drawn at random, so say how often with --trials N", axis.key);
  }
  if (size() > kMaxTrials) {
    throw invalid("the grid has {:.15g} trials, and the limit is {}; draw some with --trials N",
                  size(), kMaxTrials);
  }
  std::vector<SweepPoint> points(static_cast<std::size_t>(size()));
  for (std::size_t number = 0; number < points.size(); ++number) {
    std::size_t stride = points.size();
    for (const Axis& axis : axes_) {
      const auto values = static_cast<std::size_t>(axis.size());
      stride /= values;
      merge_into(points[number], axis.at(number / stride % values));
    }
  }
  return points;
}

std::vector<SweepPoint> SweepSpace::sample(int count, int seed) const {
  if (size() <= count) return grid();
  std::vector<SweepPoint> points;
  std::set<Settings> seen;
  for (int draw = 0; std::ssize(points) < count && draw < kDrawsPerPoint * count; ++draw) {
    SweepPoint point;
    for (const Axis& axis : axes_) {
      merge_into(point, axis.draw(hash_text(fmt::format("{} {} {}", seed, draw, axis.key)).low));
    }
    Settings texts;
    for (const auto& [key, value] : point) texts[key] = value.text;
    if (seen.insert(std::move(texts)).second) points.push_back(std::move(point));
  }
  return points;
}

}  // namespace stepwell::sweep
