#include "storage/run/checkpoint/manifest_json.h"

#include <algorithm>
#include <array>
#include <limits>
#include <map>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "storage/run/checkpoint/json_text.h"
#include "storage/run/checkpoint/large_json.h"
#include "storage/run/checkpoint/names.h"
#include "storage/run/checksummed_json.h"

namespace stepwell {
namespace {

constexpr std::string_view kTablesFeature = "piece-tables";
constexpr std::size_t kShownOfValue = 80;

// In the order of their enumerations.
constexpr std::array<std::string_view, 5> kRoles{"model", "state", "index", "side", "table"};
constexpr std::array<std::string_view, 2> kSections{"model", "state"};
constexpr std::array<std::string_view, 4> kResizes{"refuse", "reset", "copy_first", "keep_own"};

// Where a tensor's pieces are when they are not in the manifest.
struct TablePlace {
  std::size_t file = 0;
  std::size_t row = 0;
};
using TablePlaces = std::map<std::size_t, TablePlace>;  // by tensor

std::string file_json(const FileEntry& file) {
  return fmt::format(R"({{"path":{},"role":"{}","size":{},)"
                     R"("hash":{{"algorithm":"{}","block_size":{},"blocks":[{}]}}}})",
                     json_string(file.path), kRoles[static_cast<std::size_t>(file.role)], file.size,
                     kHashAlgorithm, file.block_size, json_list(file.blocks, [](const Hash& hash) {
                       return '"' + hash.hex() + '"';
                     }));
}

std::string piece_json(const Piece& piece) {
  if (const auto* box = std::get_if<Box>(&piece.region)) {
    return fmt::format(R"({{"file":{},"offset":{},"start":{},"extent":{}}})", piece.file,
                       piece.offset, json_shape(box->start), json_shape(box->extent));
  }
  const auto& flat = std::get<FlatRange>(piece.region);
  return fmt::format(R"({{"file":{},"offset":{},"begin":{},"count":{}}})", piece.file, piece.offset,
                     flat.begin, flat.count);
}

std::string tensor_json(const TensorEntry& tensor, const TablePlace* place) {
  const TensorSpec& spec = tensor.spec;
  std::string text =
      fmt::format(R"({{"name":{},"dtype":"{}","shape":{},"section":"{}",)", json_string(spec.name),
                  dtype_name(spec.dtype), json_shape(spec.shape),
                  kSections[static_cast<std::size_t>(spec.section)]);
  if (!spec.aliases.empty()) {
    text += fmt::format(R"("aliases":[{}],)", json_list(spec.aliases, json_string));
  }
  if (spec.per_rank) {
    text += fmt::format(R"("per_rank":{{"rank":{},"on_resize":"{}"}},)", spec.per_rank->rank,
                        kResizes[static_cast<std::size_t>(spec.per_rank->on_resize)]);
  }
  text += place != nullptr
              ? fmt::format(R"("table":{{"file":{},"row":{}}}}})", place->file, place->row)
              : fmt::format(R"("pieces":[{}]}})", json_list(tensor.pieces, piece_json));
  return text;
}

// A JSON string holds only UTF-8, and a value may be any bytes.
std::string metadata_json(const std::string& value) {
  return is_utf8(value) ? json_string(value) : fmt::format(R"({{"hex":"{}"}})", to_hex(value));
}

// The object that begins with `head`, with one line for each file and tensor, for grep and diff.
std::string contents_json(std::string head, const Manifest& manifest,
                          const std::vector<FileEntry>& files, const TablePlaces& places) {
  std::size_t index = 0;
  const auto next_tensor = [&](const TensorEntry& tensor) {
    const auto place = places.find(index++);
    return tensor_json(tensor, place == places.end() ? nullptr : &place->second);
  };
  const std::string tail =
      fmt::format("}},\n\"metrics\":{},\n\"files\":[\n{}],\n\"tensors\":[\n{}]}}",
                  dump_json(metrics_to_json(manifest.metrics)), json_list(files, file_json, ",\n"),
                  json_list(manifest.tensors, next_tensor, ",\n"));
  // Metadata can be large, so it is written once, with room for escapes, a checksum and padding.
  std::size_t room = kKiB;
  for (const auto& [key, value] : manifest.metadata) room += 2 * (key.size() + value.size());
  std::string text = std::move(head);
  text.reserve(text.size() + room + tail.size());
  text += fmt::format("\"id\":{},\n\"metadata\":{{", json_string(manifest.id.str()));
  for (const auto& [key, value] : manifest.metadata) {
    text.append(json_string(key)).append(":").append(metadata_json(value)) += ',';
  }
  if (!manifest.metadata.empty()) text.pop_back();
  text += tail;
  return text;
}

TablePlaces fill_tables(const Manifest& manifest, std::size_t table_pieces,
                        std::vector<EncodedManifest::Table>& tables) {
  std::vector<std::size_t> split;
  std::size_t total = 0;
  for (std::size_t i = 0; i < manifest.tensors.size(); ++i) {
    if (manifest.tensors[i].pieces.size() < 2) continue;
    split.push_back(i);
    total += manifest.tensors[i].pieces.size();
  }
  TablePlaces places;
  if (total <= table_pieces) return places;
  std::vector<const TensorEntry*> rows;
  std::size_t pieces = 0;
  for (const std::size_t tensor : split) {
    places[tensor] = {manifest.files.size() + tables.size(), rows.size()};
    rows.push_back(&manifest.tensors[tensor]);
    pieces += rows.back()->pieces.size();
    if (pieces < table_pieces && tensor != split.back()) continue;
    const auto row_json = [](const TensorEntry* row) {
      return "[" + json_list(row->pieces, piece_json) + "]";
    };
    std::string text = "{\"rows\":[\n" + json_list(rows, row_json, ",\n") + "]}\n";
    FileEntry file =
        hash_file(fmt::format("{}/{}", manifest.id.folder(), table_name(tables.size() + 1)),
                  FileEntry::Role::kTable, bytes_of(text));
    tables.push_back({std::move(file), std::move(text)});
    rows.clear();
    pieces = 0;
  }
  return places;
}

// Reads one JSON document, and blames it by name for what is missing or of the wrong kind.
class Decoder {
 public:
  Decoder(std::string text, std::string_view what, ErrorCode code)
      : what_(what), code_(code), document_(std::move(text), code, what), root_(document_.root()) {}

  void read_head(Manifest& manifest) const {
    const std::int64_t format = number(root_, "format");
    if (format != kManifestFormat) unknown("format", std::to_string(format));
    for (const JsonView feature : array(root_, "requires")) {
      if (as_text(feature, "requires") != kTablesFeature) {
        unknown("feature", as_text(feature, "requires"));
      }
    }
    manifest.run_id = text(root_, "run");
    manifest.ranks = small_number(root_, "ranks");
  }

  [[nodiscard]] TablePlaces read_contents(Manifest& manifest) const {
    const auto id = CheckpointId::parse(text(root_, "id"));
    if (!id) wrong("id", "a checkpoint's id");
    manifest.id = *id;
    for (const auto [key, value] : object(root_, "metadata")) {
      manifest.metadata[std::string(key)] =
          value.is_object() ? read_hex(value) : std::string(as_text(value, "metadata"));
    }
    for (const auto [key, value] : object(root_, "metrics")) {
      manifest.metrics[std::string(key)] = as_metric(value);
    }
    for (const JsonView file : array(root_, "files")) manifest.files.push_back(read_file(file));
    TablePlaces places;
    manifest.tensors.reserve(array(root_, "tensors").size());
    for (const JsonView tensor : array(root_, "tensors")) {
      TensorEntry entry{read_spec(tensor), {}};
      if (has(tensor, "table")) {
        const JsonView table = field(tensor, "table");
        places[manifest.tensors.size()] = {index(table, "file"), index(table, "row")};
      } else {
        entry.pieces = read_pieces(field(tensor, "pieces"));
      }
      manifest.tensors.push_back(std::move(entry));
    }
    return places;
  }

  // `wanted` has the tensors by row.
  void read_rows(const std::map<std::size_t, std::size_t>& wanted, Manifest& manifest) const {
    std::size_t number = 0;
    for (const JsonView row : array(root_, "rows")) {
      const auto found = wanted.find(number++);
      if (found != wanted.end()) manifest.tensors[found->second].pieces = read_pieces(row);
    }
    if (wanted.rbegin()->first >= number) wrong("rows", "as long as the manifest says");
  }

 private:
  [[noreturn]] void wrong(std::string_view key, std::string_view expected) const {
    throw make_error(code_, "{} is malformed: '{}' is not {}", what_, key, expected);
  }

  [[noreturn]] void unknown(std::string_view kind, std::string_view value) const {
    throw make_error(ErrorCode::kUnsupported,
                     "{} uses the {} '{}', which stepwell {} does not know; upgrade stepwell",
                     what_, kind, printable(value.substr(0, kShownOfValue)), version());
  }

  [[nodiscard]] static bool has(JsonView parent, std::string_view key) {
    return find_field(parent, key).has_value();
  }

  [[nodiscard]] JsonView field(JsonView parent, std::string_view key) const {
    const std::optional<JsonView> found = find_field(parent, key);
    if (!found) wrong(key, "there");
    return *found;
  }

  [[nodiscard]] std::string_view as_text(JsonView value, std::string_view key) const {
    if (!value.is_string()) wrong(key, "text");
    return value.get_string().value_unsafe();
  }

  [[nodiscard]] std::int64_t as_number(JsonView value, std::string_view key) const {
    const std::optional<std::int64_t> count = as_count(value);
    if (!count) wrong(key, "a whole number from 0 to 2^63 - 1");
    return *count;
  }

  [[nodiscard]] double as_metric(JsonView value) const {
    if (value.is_number()) return value.get_double().value_unsafe();
    const std::string_view word = value.is_string() ? as_text(value, "metrics") : "";
    if (word != "nan" && word != "inf" && word != "-inf") wrong("metrics", "numbers by name");
    return std::stod(std::string(word));
  }

  [[nodiscard]] simdjson::dom::array as_array(JsonView value, std::string_view key) const {
    if (!value.is_array()) wrong(key, "an array");
    return value.get_array().value_unsafe();
  }

  [[nodiscard]] std::string_view text(JsonView parent, std::string_view key) const {
    return as_text(field(parent, key), key);
  }

  [[nodiscard]] std::int64_t number(JsonView parent, std::string_view key) const {
    return as_number(field(parent, key), key);
  }

  [[nodiscard]] std::size_t index(JsonView parent, std::string_view key) const {
    return static_cast<std::size_t>(number(parent, key));
  }

  [[nodiscard]] int small_number(JsonView parent, std::string_view key) const {
    if (number(parent, key) > std::numeric_limits<int>::max()) wrong(key, "below 2^31");
    return static_cast<int>(number(parent, key));
  }

  [[nodiscard]] simdjson::dom::array array(JsonView parent, std::string_view key) const {
    return as_array(field(parent, key), key);
  }

  [[nodiscard]] simdjson::dom::object object(JsonView parent, std::string_view key) const {
    const JsonView value = field(parent, key);
    if (!value.is_object()) wrong(key, "an object");
    return value.get_object().value_unsafe();
  }

  [[nodiscard]] Shape shape(JsonView parent, std::string_view key) const {
    const simdjson::dom::array values = array(parent, key);
    Shape sizes;
    sizes.reserve(values.size());
    for (const JsonView value : values) sizes.push_back(as_number(value, key));
    return sizes;
  }

  template <typename Enum, std::size_t N>
  [[nodiscard]] Enum choice(JsonView parent, std::string_view key,
                            const std::array<std::string_view, N>& names) const {
    const auto found = std::find(names.begin(), names.end(), text(parent, key));
    if (found == names.end()) unknown(key, text(parent, key));
    return static_cast<Enum>(found - names.begin());
  }

  [[nodiscard]] std::string read_hex(JsonView parent) const {
    if (std::optional<std::string> bytes = from_hex(text(parent, "hex"))) return std::move(*bytes);
    wrong("hex", "pairs of hexadecimal digits");
  }

  [[nodiscard]] FileEntry read_file(JsonView json) const {
    const JsonView hash = field(json, "hash");
    if (text(hash, "algorithm") != kHashAlgorithm) unknown("hash", text(hash, "algorithm"));
    FileEntry file;
    file.path = text(json, "path");
    file.role = choice<FileEntry::Role>(json, "role", kRoles);
    file.size = index(json, "size");
    file.block_size = index(hash, "block_size");
    for (const JsonView block : array(hash, "blocks")) {
      const auto parsed = Hash::from_hex(as_text(block, "blocks"));
      if (!parsed) wrong("blocks", "a list of hashes with 32 digits");
      file.blocks.push_back(*parsed);
    }
    return file;
  }

  [[nodiscard]] TensorSpec read_spec(JsonView json) const {
    const auto dtype = parse_dtype(text(json, "dtype"));
    if (!dtype) unknown("type", text(json, "dtype"));
    TensorSpec spec;
    spec.name = text(json, "name");
    spec.dtype = *dtype;
    spec.shape = shape(json, "shape");
    spec.section = choice<Section>(json, "section", kSections);
    if (has(json, "aliases")) {
      for (const JsonView alias : array(json, "aliases")) {
        spec.aliases.emplace_back(as_text(alias, "aliases"));
      }
    }
    if (has(json, "per_rank")) {
      const JsonView facts = field(json, "per_rank");
      spec.per_rank = {small_number(facts, "rank"), choice<OnResize>(facts, "on_resize", kResizes)};
    }
    return spec;
  }

  [[nodiscard]] std::vector<Piece> read_pieces(JsonView list) const {
    std::vector<Piece> pieces;
    for (const JsonView json : as_array(list, "pieces")) {
      Piece& piece = pieces.emplace_back();
      piece.file = index(json, "file");
      piece.offset = index(json, "offset");
      if (has(json, "start") == has(json, "begin")) wrong("pieces", "boxes or ranges");
      if (has(json, "start")) {
        Box& box = piece.region.emplace<Box>();
        box.start = shape(json, "start");
        box.extent = shape(json, "extent");
      } else {
        piece.region = FlatRange{number(json, "begin"), number(json, "count")};
      }
    }
    return pieces;
  }

  std::string what_;
  ErrorCode code_;
  LargeJson document_;
  JsonView root_;
};

template <typename Check>
void damaged_unless(std::string_view what, const Check& check) {
  try {
    check();
  } catch (const Error& error) {
    throw make_error(ErrorCode::kDamaged, "{} is malformed: {}", what, error.what());
  }
}

void read_tables(Manifest& manifest, const TablePlaces& places, std::string_view what,
                 const TableReader& read_table) {
  damaged_unless(what, [&] { check_files(manifest.files); });
  std::map<std::size_t, std::map<std::size_t, std::size_t>> tensors;  // by file and row
  for (const auto& [tensor, place] : places) {
    if (place.file >= manifest.files.size() ||
        manifest.files[place.file].role != FileEntry::Role::kTable ||
        !tensors[place.file].emplace(place.row, tensor).second) {
      throw make_error(ErrorCode::kDamaged, "{} is malformed: {} has no table row of its own", what,
                       describe_tensor(manifest.tensors[tensor].spec));
    }
  }
  for (const auto& [file, rows] : tensors) {
    const FileEntry& entry = manifest.files[file];
    Decoder(read_table(entry), entry.path, ErrorCode::kDamaged).read_rows(rows, manifest);
  }
}

}  // namespace

EncodedManifest encode_manifest(const Manifest& manifest, std::size_t table_pieces) {
  EncodedManifest encoded;
  const TablePlaces places = fill_tables(manifest, table_pieces, encoded.tables);
  std::vector<FileEntry> files = manifest.files;
  for (const auto& table : encoded.tables) files.push_back(table.file);
  std::string head = fmt::format(R"({{"format":{},"requires":[{}],"run":{},"step":{},"ranks":{},)",
                                 kManifestFormat, places.empty() ? "" : json_string(kTablesFeature),
                                 json_string(manifest.run_id), manifest.id.step, manifest.ranks);
  encoded.text = add_checksum(contents_json(std::move(head), manifest, files, places));
  return encoded;
}

Manifest decode_manifest(std::string_view text, std::string_view what,
                         const TableReader& read_table) {
  if (text.size() > kMaxManifestSize) {
    throw make_error(ErrorCode::kDamaged, "{} passes the limit of {}", what,
                     format_bytes(kMaxManifestSize));
  }
  verify_checksum(text, what);
  Manifest manifest;
  const TablePlaces places = [&] {
    const Decoder decoder(std::string(text), what, ErrorCode::kDamaged);
    decoder.read_head(manifest);
    return decoder.read_contents(manifest);
  }();
  if (!places.empty()) read_tables(manifest, places, what, read_table);
  damaged_unless(what, [&] { check_manifest(manifest); });
  return manifest;
}

std::string encode_report(const Manifest& part) { return contents_json("{", part, part.files, {}); }

Manifest decode_report(std::string text, std::string_view what) {
  Manifest part;
  const Decoder decoder(std::move(text), what, ErrorCode::kInvalid);
  if (!decoder.read_contents(part).empty()) {
    throw make_error(ErrorCode::kInvalid, "{} is malformed: it refers to a piece table", what);
  }
  return part;
}

}  // namespace stepwell
