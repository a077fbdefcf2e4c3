#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "storage/run/checkpoint/json_text.h"
#include "storage/run/checkpoint/manifest_json.h"
#include "storage/run/checkpoint/manifest_words.h"
#include "storage/run/checkpoint/names.h"
#include "storage/run/checksummed_json.h"

namespace stepwell {
namespace {

std::string hash_json(const Hash& hash) { return '"' + hash.hex() + '"'; }

std::string file_json(const FileEntry& file) {
  return fmt::format(R"({{"path":{},"role":"{}","size":{},)"
                     R"("hash":{{"algorithm":"{}","block_size":{},"blocks":[{}]}}}})",
                     json_string(file.path), kRoles[static_cast<std::size_t>(file.role)], file.size,
                     kHashAlgorithm, file.block_size, json_list(file.blocks, hash_json));
}

std::string region_fields(const Region& region) {
  if (const auto* box = std::get_if<Box>(&region)) {
    return fmt::format(R"("start":{},"extent":{})", json_shape(box->start),
                       json_shape(box->extent));
  }
  const auto& flat = std::get<FlatRange>(region);
  return fmt::format(R"("begin":{},"count":{})", flat.begin, flat.count);
}

std::string piece_json(const Piece& piece) {
  return fmt::format(R"({{"file":{},"offset":{},{}}})", piece.file, piece.offset,
                     region_fields(piece.region));
}

std::string repeat_json(const Repeat& repeat) {
  return fmt::format(R"({{"axis":{},"count":{},"step":{},"rank_step":{}}})", repeat.axis,
                     repeat.count, repeat.step, repeat.rank_step);
}

std::string grid_json(const Grid& grid) {
  return fmt::format(R"({{"rank":{},{},"repeat":[{}]}})", grid.rank, region_fields(grid.first),
                     json_list(grid.repeats, repeat_json));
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
  if (tensor.tiling) return text + fmt::format(R"("tiling":{}}})", *tensor.tiling);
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
  const std::string last =
      manifest.rank_tables.empty()
          ? "\"tensors\":[\n" + json_list(manifest.tensors, next_tensor, ",\n")
          : "\"rank_tables\":[\n" + json_list(manifest.rank_tables, hash_json, ",\n");
  const std::string tail = fmt::format("}},\n\"metrics\":{},\n\"files\":[\n{}],\n{}]}}",
                                       dump_json(metrics_to_json(manifest.metrics)),
                                       json_list(files, file_json, ",\n"), last);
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

std::string tensor_lines(const Manifest& manifest) {
  const auto line = [](const TensorEntry& tensor) { return tensor_json(tensor, nullptr); };
  return json_list(manifest.tensors, line, ",\n");
}

}  // namespace

EncodedManifest encode_manifest(const Manifest& manifest, std::size_t table_pieces) {
  EncodedManifest encoded;
  const TablePlaces places = fill_tables(manifest, table_pieces, encoded.tables);
  std::vector<FileEntry> files = manifest.files;
  for (const auto& table : encoded.tables) files.push_back(table.file);
  std::string head = fmt::format(R"({{"format":{},"requires":[{}],"run":{},"step":{},"ranks":{},)",
                                 manifest.rank_tables.empty() ? kListedFormat : kTabledFormat,
                                 places.empty() ? "" : json_string(kTablesFeature),
                                 json_string(manifest.run_id), manifest.id.step, manifest.ranks);
  encoded.text = add_checksum(contents_json(std::move(head), manifest, files, places));
  return encoded;
}

std::string encode_report(const Manifest& part) { return contents_json("{", part, part.files, {}); }

std::string encode_tensor_table(const Manifest& manifest) {
  const auto line = [](const Tiling& tiling) { return "[" + json_list(tiling, grid_json) + "]"; };
  return fmt::format("{{\"tilings\":[\n{}],\n\"tensors\":[\n{}]}}\n",
                     json_list(manifest.tilings, line, ",\n"), tensor_lines(manifest));
}

std::string encode_rank_table(const Manifest& part) {
  return fmt::format("{{\"files\":[\n{}],\n\"tensors\":[\n{}]}}\n",
                     json_list(part.files, file_json, ",\n"), tensor_lines(part));
}

}  // namespace stepwell
