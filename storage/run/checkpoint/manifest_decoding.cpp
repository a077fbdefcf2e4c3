#include <algorithm>
#include <charconv>
#include <limits>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/checkpoint/large_json.h"
#include "storage/run/checkpoint/manifest_json.h"
#include "storage/run/checkpoint/manifest_words.h"
#include "storage/run/checkpoint/names.h"
#include "storage/run/checksummed_json.h"

namespace stepwell {
namespace {

constexpr std::size_t kShownOfValue = 80;

// Reads one JSON document, and blames it by name for what is missing or of the wrong kind.
class Decoder {
 public:
  Decoder(std::string text, std::string_view what, ErrorCode code)
      : what_(what), code_(code), document_(std::move(text), code, what), root_(document_.root()) {}

  // Returns the format.
  std::int64_t read_head(Manifest& manifest) const {
    const std::int64_t format = number(root_, "format");
    if (format != kListedFormat && format != kTabledFormat)
      unknown("format", std::to_string(format));
    for (const JsonView feature : array(root_, "requires")) {
      if (as_text(feature, "requires") != kTablesFeature) {
        unknown("feature", as_text(feature, "requires"));
      }
    }
    manifest.run_id = text(root_, "run");
    manifest.ranks = small_number(root_, "ranks");
    return format;
  }

  void read_extras(Manifest& manifest) const {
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
  }

  void read_files(Manifest& manifest) const {
    for (const JsonView file : array(root_, "files")) manifest.files.push_back(read_file(file));
  }

  void read_rank_tables(Manifest& manifest) const {
    manifest.rank_tables = hashes(root_, "rank_tables");
    if (std::ssize(manifest.rank_tables) != manifest.ranks)
      wrong("rank_tables", "one for each rank");
  }

  void read_tensor_table(Manifest& manifest) const {
    for (const JsonView grids : array(root_, "tilings")) {
      Tiling& tiling = manifest.tilings.emplace_back();
      for (const JsonView grid : as_array(grids, "tilings")) tiling.push_back(read_grid(grid));
    }
    manifest.tensors.reserve(array(root_, "tensors").size());
    for (const JsonView tensor : array(root_, "tensors")) {
      manifest.tensors.push_back({read_spec(tensor), {}, index(tensor, "tiling")});
    }
  }

  [[nodiscard]] TablePlaces read_tensors(Manifest& manifest) const {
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

  [[nodiscard]] std::vector<Hash> hashes(JsonView parent, std::string_view key) const {
    std::vector<Hash> all;
    for (const JsonView value : array(parent, key)) {
      const auto parsed = Hash::from_hex(as_text(value, key));
      if (!parsed) wrong(key, "a list of hashes with 32 digits");
      all.push_back(*parsed);
    }
    return all;
  }

  [[nodiscard]] FileEntry read_file(JsonView json) const {
    const JsonView hash = field(json, "hash");
    if (text(hash, "algorithm") != kHashAlgorithm) unknown("hash", text(hash, "algorithm"));
    FileEntry file;
    file.path = text(json, "path");
    file.role = choice<FileEntry::Role>(json, "role", kRoles);
    file.size = index(json, "size");
    file.block_size = index(hash, "block_size");
    file.blocks = hashes(hash, "blocks");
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

  [[nodiscard]] Region read_region(JsonView json, std::string_view key) const {
    if (has(json, "start") == has(json, "begin")) wrong(key, "boxes or ranges");
    if (has(json, "begin")) return FlatRange{number(json, "begin"), number(json, "count")};
    Box box;
    box.start = shape(json, "start");
    box.extent = shape(json, "extent");
    return box;
  }

  [[nodiscard]] std::vector<Piece> read_pieces(JsonView list) const {
    std::vector<Piece> pieces;
    for (const JsonView json : as_array(list, "pieces")) {
      Piece& piece = pieces.emplace_back();
      piece.file = index(json, "file");
      piece.offset = index(json, "offset");
      piece.region = read_region(json, "pieces");
    }
    return pieces;
  }

  [[nodiscard]] Grid read_grid(JsonView json) const {
    Grid grid{read_region(json, "tilings")};
    grid.rank = small_number(json, "rank");
    for (const JsonView repeat : array(json, "repeat")) {
      std::int64_t rank_step = 0;
      if (field(repeat, "rank_step").get(rank_step) != simdjson::SUCCESS ||
          !std::in_range<int>(rank_step)) {
        wrong("rank_step", "a whole number between -2^31 and 2^31");
      }
      grid.repeats.push_back({index(repeat, "axis"), number(repeat, "count"),
                              number(repeat, "step"), static_cast<int>(rank_step)});
    }
    return grid;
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

void read_tensor_table(Manifest& manifest, std::string_view what, const TableReader& read_table) {
  damaged_unless(what, [&] { check_files(manifest.files); });
  const auto table =
      std::ranges::find(manifest.files, kTensorTableName, &FileEntry::path_in_folder);
  if (table == manifest.files.end() || table->role != FileEntry::Role::kTable) {
    throw make_error(ErrorCode::kDamaged, "{} is malformed: it lists no {}", what,
                     kTensorTableName);
  }
  Decoder(read_table(*table), table->path, ErrorCode::kDamaged).read_tensor_table(manifest);
}

}  // namespace

Manifest decode_manifest(std::string_view text, std::string_view what,
                         const TableReader& read_table) {
  if (text.size() > kMaxManifestSize) {
    throw make_error(ErrorCode::kDamaged, "{} passes the limit of {}", what,
                     format_bytes(kMaxManifestSize));
  }
  verify_checksum(text, what);
  Manifest manifest;
  TablePlaces places;
  {
    const Decoder decoder(std::string(text), what, ErrorCode::kDamaged);
    const std::int64_t format = decoder.read_head(manifest);
    decoder.read_extras(manifest);
    decoder.read_files(manifest);
    if (format == kTabledFormat) decoder.read_rank_tables(manifest);
    if (format == kListedFormat) places = decoder.read_tensors(manifest);
  }
  if (!places.empty()) read_tables(manifest, places, what, read_table);
  if (!manifest.rank_tables.empty()) read_tensor_table(manifest, what, read_table);
  damaged_unless(what, [&] { check_manifest(manifest); });
  return manifest;
}

Manifest decode_rank_table(std::string text, std::string_view what, int rank, int ranks) {
  Manifest part{.ranks = ranks};
  const Decoder decoder(std::move(text), what, ErrorCode::kDamaged);
  decoder.read_files(part);
  const auto is_shard = [](const FileEntry& file) {
    return file.role == FileEntry::Role::kModel || file.role == FileEntry::Role::kState;
  };
  const auto is_own = [&](const TensorEntry& tensor) {
    return tensor.spec.per_rank && tensor.spec.per_rank->rank == rank;
  };
  if (!decoder.read_tensors(part).empty() || !std::ranges::all_of(part.files, is_shard) ||
      !std::ranges::all_of(part.tensors, is_own)) {
    throw make_error(ErrorCode::kDamaged,
                     "{} is malformed: it lists more than the shards and the per-rank values of "
                     "rank {}",
                     what, rank);
  }
  damaged_unless(what, [&] { check_manifest(part); });
  return part;
}

Manifest decode_report(std::string text, std::string_view what) {
  Manifest part;
  const Decoder decoder(std::move(text), what, ErrorCode::kInvalid);
  decoder.read_extras(part);
  decoder.read_files(part);
  if (!decoder.read_tensors(part).empty()) {
    throw make_error(ErrorCode::kInvalid, "{} is malformed: it refers to a piece table", what);
  }
  return part;
}

}  // namespace stepwell
