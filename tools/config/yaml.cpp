#include "tools/config/yaml.h"

#include <stepwell/text.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <cerrno>
#include <map>
#include <sstream>

#include "base/error.h"
#include "base/text_file.h"

namespace stepwell::config {
namespace {

using Kind = YamlNode::Kind;

// UTF-8, with a line feed for every line end.
std::string decode(std::string_view bytes, const std::string& source) {
  std::optional<std::string> decoded = decode_text(bytes);
  if (!decoded) throw invalid("{} is not a text file of YAML; save it as UTF-8", source);
  std::string& text = *decoded;
  if (text.ends_with('\x1A')) text.pop_back();  // how DOS tools end a file
  text += '\n';
  std::string result;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text.compare(i, 2, "\r\n") == 0) continue;
    const bool line_end = text[i] == '\r' || text[i] == '\n';
    // yaml-cpp refuses a tab even on a line that is otherwise empty.
    if (line_end) result.erase(result.find_last_not_of(" \t") + 1);
    result += line_end ? '\n' : text[i];
  }
  return result;
}

// Names slips that yaml-cpp would misread or describe badly. JSON may be indented with tabs.
void check_lines(const std::string& text, const std::string& source) {
  constexpr std::string_view kNoBreakSpace = "\xC2\xA0";
  if (text.starts_with('{')) return;
  std::istringstream lines(text);
  std::string line;
  for (int number = 1; std::getline(lines, line); ++number) {
    const std::size_t start = line.find_first_not_of(" \t");
    if (start == std::string::npos || line[start] == '#') continue;
    if (line.find('\t') < start) {
      throw invalid("{}, line {}: YAML does not allow tabs for indenting; use spaces", source,
                    number);
    }
    if (line.compare(start, 2, kNoBreakSpace) == 0 ||
        line.find(":" + std::string(kNoBreakSpace)) != std::string::npos) {
      throw invalid(
          "{}, line {}: it has a no-break space, as text from a web page may; type a plain one",
          source, number);
    }
    if (line.starts_with("```")) {
      throw invalid("{}, line {}: this is Markdown's code fence, not YAML; remove it", source,
                    number);
    }
  }
}

// Builds from events, because yaml-cpp's own tree has no limits and allows aliases that loop.
class TreeBuilder : public YAML::EventHandler {
 public:
  explicit TreeBuilder(std::string source) : source_(std::move(source)) {}

  [[nodiscard]] YamlNode::Pointer root() const { return root_; }

  void OnDocumentStart(const YAML::Mark& mark) override {
    // yaml-cpp reports empty documents without end where it is stuck at a stray comma.
    if (++documents_ > kMaxConfigDepth) throw error(mark.line + 1, "this is not valid YAML");
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    open({Kind::kNull, mark.line + 1}, anchor);
    close();
  }
  void OnScalar(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                const std::string& text) override {
    open({Kind::kScalar, mark.line + 1, text}, anchor);
    close();
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) throw error(mark.line + 1, "this alias is inside its own anchor");
    count(found->second.values, mark.line + 1);
    add(found->second.node);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value) override {
    open({Kind::kList, mark.line + 1}, anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value) override {
    open({Kind::kMap, mark.line + 1}, anchor);
  }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    YamlNode node;
    YAML::anchor_t anchor;
    std::size_t values_before;
  };
  struct Anchored {
    YamlNode::Pointer node;
    std::size_t values;
  };

  [[nodiscard]] Error error(int line, const std::string& what) const {
    return invalid("{}, line {}: {}", source_, line, what);
  }

  void count(std::size_t values, int line) {
    values_ += values;
    if (values_ <= kMaxConfigValues) return;
    throw error(line,
                fmt::format("a config may have {} values at most, counting what aliases repeat",
                            kMaxConfigValues));
  }

  void open(YamlNode node, YAML::anchor_t anchor) {
    if (open_.size() > kMaxConfigDepth) {
      throw error(node.line,
                  fmt::format("a config may nest {} levels deep at most", kMaxConfigDepth));
    }
    open_.push_back({std::move(node), anchor, values_});
    count(1, open_.back().node.line);
  }

  void close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    if (done.node.kind == Kind::kMap) check_keys(done.node);
    const auto node = std::make_shared<const YamlNode>(std::move(done.node));
    if (done.anchor != YAML::NullAnchor)
      anchors_[done.anchor] = {node, values_ - done.values_before};
    add(node);
  }

  void add(const YamlNode::Pointer& node) {
    if (!open_.empty()) {
      open_.back().node.items.push_back(node);
    } else if (root_->kind == Kind::kNull) {
      root_ = node;
    } else if (node->kind != Kind::kNull) {
      throw error(node->line, "a second YAML document starts here; a config is one document");
    }
  }

  void check_keys(const YamlNode& map) const {
    std::map<std::string_view, int> lines;
    for (std::size_t i = 0; i < map.items.size(); i += 2) {
      const YamlNode& key = *map.items[i];
      if (key.kind != Kind::kScalar) throw error(key.line, "a key must be a plain name");
      if (const auto [first, fresh] = lines.emplace(key.text, key.line); !fresh) {
        throw error(key.line,
                    fmt::format("duplicate key '{:.80}', first set on line {}; keep one of them",
                                key.text, first->second));
      }
    }
  }

  std::string source_;
  YamlNode::Pointer root_ = std::make_shared<const YamlNode>();
  std::vector<Open> open_;
  std::map<YAML::anchor_t, Anchored> anchors_;
  std::size_t values_ = 0;
  std::size_t documents_ = 0;
};

}  // namespace

YamlNode::Pointer parse_yaml(std::string_view bytes, const std::string& source) {
  if (bytes.size() > kMaxConfigBytes) {
    throw invalid("{} is over a config's limit of {}; is it the right file?", source,
                  format_bytes(kMaxConfigBytes));
  }
  std::istringstream stream(decode(bytes, source));
  check_lines(stream.str(), source);
  TreeBuilder builder(source);
  try {
    for (YAML::Parser parser(stream); parser.HandleNextDocument(builder);) {
    }
  } catch (const YAML::Exception& error) {
    throw invalid(
        "{}, line {}: this is not valid YAML ({}); check the indenting, brackets and quotes",
        source, error.mark.line + 1, error.msg);
  }
  return builder.root();
}

std::string read_config_file(const std::filesystem::path& file) {
  if (auto bytes = read_up_to(file, kMaxConfigBytes)) return std::move(*bytes);
  const std::string cause = errno_text(errno);
  throw invalid("cannot read the config {}: {}", file.string(), cause);
}

std::string yaml_quoted(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (c == '"' || c == '\\' || c == '\n') escaped += '\\';
    escaped += c == '\n' ? 'n' : c;
  }
  return '"' + printable(escaped) + '"';
}

}  // namespace stepwell::config
