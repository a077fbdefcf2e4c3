#include "storage/run/checkpoint/short_report.h"

#include "base/error.h"
#include "base/wire.h"
#include "storage/run/checkpoint/manifest_json.h"
#include "storage/run/checkpoint/names.h"

namespace stepwell {

STEPWELL_WIRE_FIELDS(ShortReport::WholeTensor, it.file, it.bytes)
STEPWELL_WIRE_FIELDS(ShortReport, it.id, it.table_hash.high, it.table_hash.low, it.sizes,
                     it.tiled_bytes, it.model, it.listed, it.all_tiled_bytes)

namespace {

// A report of format 1 starts with a brace.
constexpr char kShortReportMark = '2';

void note_piece(ShortReport& report, const TensorSpec& spec, const Piece& piece,
                const FileEntry& file) {
  const std::uint64_t bytes = region_bytes(spec, piece.region);
  report.tiled_bytes += bytes;
  if (spec.section != Section::kModel || !report.model) return;
  if (keeps_its_name(spec, piece.region)) {
    (*report.model)[spec.name] = {std::string(file.path_in_folder()), bytes};
  } else {
    report.model.reset();
  }
}

FileEntry write_table(Store& store, const CheckpointId& id, std::string_view name,
                      const std::string& text) {
  check_manifest_size(text);
  FileEntry file =
      hash_file(fmt::format("{}/{}", id.folder(), name), FileEntry::Role::kTable, bytes_of(text));
  store.write(file.path, MemorySource(bytes_of(text)));
  return file;
}

}  // namespace

std::string write_tables(Store& store, Manifest part, int rank, int ranks, const Manifest* tiled) {
  ShortReport report{.id = part.id.str()};
  report.model.emplace();
  Manifest own;
  for (TensorEntry& tensor : std::exchange(part.tensors, {})) {
    if (tensor.spec.per_rank) {
      own.tensors.push_back(std::move(tensor));
      continue;
    }
    for (const Piece& piece : tensor.pieces) {
      note_piece(report, tensor.spec, piece, part.files[piece.file]);
    }
  }
  // The shards come first, so the pieces' numbers for them stay right.
  for (FileEntry& file : std::exchange(part.files, {})) {
    const bool side = file.role == FileEntry::Role::kSide;
    if (!side) report.sizes.emplace(file.path_in_folder(), file.size);
    (side ? part : own).files.push_back(std::move(file));
  }
  const std::string name = rank_table_name(rank, ranks);
  const std::string text = encode_rank_table(own);
  report.sizes[name] = write_table(store, part.id, name, text).size;
  report.table_hash = hash_text(text);

  if (tiled != nullptr) {
    check_manifest(*tiled);
    part.files.push_back(
        write_table(store, part.id, kTensorTableName, encode_tensor_table(*tiled)));
    report.listed = encode_report(part);
    for (const TensorEntry& tensor : tiled->tensors) {
      report.all_tiled_bytes += byte_size(tensor.spec.dtype, tensor.spec.shape);
    }
  }
  return kShortReportMark + wire::encode(report);
}

bool is_short_report(std::string_view report) { return report.starts_with(kShortReportMark); }

ShortReport decode_short_report(std::string_view report, int rank) {
  auto decoded =
      is_short_report(report) ? wire::decode<ShortReport>(report.substr(1)) : std::nullopt;
  if (decoded) return std::move(*decoded);
  throw invalid("the report of rank {} is not one of format 2", rank);
}

}  // namespace stepwell
