#include "storage/run/checkpoint/rank_tables.h"

#include <algorithm>

#include "base/error.h"
#include "base/parallel.h"
#include "storage/run/checkpoint/manifest_json.h"
#include "storage/run/checkpoint/names.h"
#include "storage/run/checkpoint/safetensors.h"
#include "storage/run/checkpoint/verified_file.h"

namespace stepwell {
namespace {

constexpr std::uint64_t kTableFetchers = 16;
constexpr int kTablesAtOnce = 1024;

}  // namespace

std::string RankTables::path_of(int rank) const {
  return fmt::format("{}/{}", manifest_.id.folder(), rank_table_name(rank, manifest_.ranks));
}

const RankTables::Table& RankTables::of_rank(int rank) {
  if (const auto known = tables_.find(rank); known != tables_.end()) return known->second;
  const std::string path = path_of(rank);
  std::optional<std::string> text;
  if (!wait_.until(path,
                   [&] { return (text = store_->read(path, kMaxManifestSize)).has_value(); })) {
    throw damaged_file(*store_, path, "is missing");
  }
  return adopt(rank, std::move(*text));
}

void RankTables::read_all(const Clock& clock) {
  for (int first = 0; first < manifest_.ranks; first += kTablesAtOnce) {
    std::vector<std::optional<std::string>> texts(
        static_cast<std::size_t>(std::min(kTablesAtOnce, manifest_.ranks - first)));
    // A bucket takes as long for many requests as for one.
    if (!store_->is_local()) {
      run_in_parallel(clock, texts.size(), kTableFetchers, [&](std::uint64_t i, const Clock&) {
        texts[i] = store_->read(path_of(first + static_cast<int>(i)), kMaxManifestSize);
      });
    }
    int rank = first;
    for (std::optional<std::string>& text : texts) {
      text ? adopt(rank, std::move(*text)) : of_rank(rank);
      ++rank;
    }
  }
}

const RankTables::Table& RankTables::adopt(int rank, std::string text) {
  const std::string path = path_of(rank);
  if (hash_text(text) != manifest_.rank_tables[static_cast<std::size_t>(rank)]) {
    throw damaged_file(*store_, path, "is altered: it fails the hash that the manifest records");
  }
  FileEntry own = hash_file(path, FileEntry::Role::kTable, bytes_of(text));
  Manifest part = decode_rank_table(std::move(text), store_->url(path), rank, manifest_.ranks);
  part.files.push_back(std::move(own));

  Table& table = tables_[rank];
  for (FileEntry& file : part.files) {
    table.files.push_back(manifest_.files.size());
    manifest_.files.push_back(std::move(file));
  }
  ranks_by_table_file_[table.files.back()] = rank;
  table.per_rank_values = std::move(part.tensors);
  for (TensorEntry& value : table.per_rank_values) {
    for (Piece& piece : value.pieces) piece.file = table.files[piece.file];
  }
  return table;
}

const std::vector<SavedRegion>& RankTables::pieces_for(const TensorEntry& tensor,
                                                       const Box& window) {
  const TensorSpec& spec = tensor.spec;
  Search& last = last_search_[*tensor.tiling];
  if (last.bits == dtype_bits(spec.dtype) && last.shape == spec.shape && last.window == window) {
    return last.found;
  }
  std::vector<SavedRegion> found =
      find_pieces(spec.shape, manifest_.tilings[*tensor.tiling], window);
  std::vector<Region> regions;
  regions.reserve(found.size());
  for (const SavedRegion& piece : found) regions.push_back(piece.region);
  try {
    check_tiling(spec, regions, window);
  } catch (const Error& error) {
    throw damaged_file(*store_, fmt::format("{}/{}", manifest_.id.folder(), kTensorTableName),
                       fmt::format("is malformed: {}", error.what()));
  }
  last = {spec.shape, dtype_bits(spec.dtype), window, std::move(found)};
  return last.found;
}

RankTables::PieceKey RankTables::key_of(std::string name, DType dtype, const Shape& shape) {
  name += text_of(std::as_bytes(std::span(shape)));
  name += static_cast<char>(shape.size());
  name += static_cast<char>(dtype);
  const Hash hash = hash_text(name);
  return {hash.high, hash.low};
}

const RankTables::Header& RankTables::header_of(std::size_t file) {
  if (const auto known = headers_.find(file); known != headers_.end()) return known->second;
  const FileEntry& entry = manifest_.files[file];
  SafetensorsHeader stored =
      read_safetensors_header(VerifiedFile(store_, wait_, entry), store_->url(entry.path));
  Header& header = headers_[file];
  header.size = stored.size;
  header.offsets.reserve(stored.tensors.size());
  for (SafetensorsHeader::Tensor& piece : stored.tensors) {
    header.offsets.emplace_back(key_of(std::move(piece.name), piece.dtype, piece.shape),
                                stored.size + piece.begin);
  }
  std::ranges::sort(header.offsets);
  return header;
}

std::optional<std::uint64_t> RankTables::checked_header(std::size_t file) const {
  const auto known = headers_.find(file);
  return known == headers_.end() ? std::nullopt : std::optional(known->second.size);
}

Piece RankTables::locate(const TensorSpec& spec, const SavedRegion& saved) {
  const std::string name = stored_name(spec, saved.region);
  const PieceKey key = key_of(name, spec.dtype, stored_shape(spec, saved.region));
  const auto role =
      spec.section == Section::kModel ? FileEntry::Role::kModel : FileEntry::Role::kState;
  for (const std::size_t file : of_rank(saved.rank).files) {
    if (manifest_.files[file].role != role) continue;
    const auto& offsets = header_of(file).offsets;
    const auto found = std::ranges::lower_bound(offsets, std::pair(key, std::uint64_t{0}));
    if (found != offsets.end() && found->first == key) return {saved.region, file, found->second};
  }
  throw damaged_file(*store_, path_of(saved.rank),
                     fmt::format("lists no shard that has the piece '{}'", printable(name)));
}

void RankTables::sort_pieces_by_rank() {
  std::vector<std::vector<const TensorSpec*>> tensors(manifest_.tilings.size());
  std::vector<std::vector<std::pair<std::size_t, Region>>> pieces(manifest_.rank_tables.size());
  for (const TensorEntry& tensor : manifest_.tensors) {
    if (!tensor.tiling) continue;
    const Shape& shape = tensor.spec.shape;
    const auto& all = pieces_for(tensor, {Shape(shape.size()), shape});
    tensors[*tensor.tiling].push_back(&tensor.spec);
    if (tensors[*tensor.tiling].size() > 1) continue;
    for (const auto& [region, rank] : all) {
      pieces[static_cast<std::size_t>(rank)].emplace_back(*tensor.tiling, region);
    }
  }
  tensors_by_tiling_ = std::move(tensors);
  pieces_by_rank_ = std::move(pieces);
}

void RankTables::check_if_table(std::size_t file) {
  const auto table = ranks_by_table_file_.find(file);
  if (table == ranks_by_table_file_.end()) return;
  const int rank = table->second;
  if (pieces_by_rank_.empty()) sort_pieces_by_rank();
  for (const auto& [tiling, region] : pieces_by_rank_[static_cast<std::size_t>(rank)]) {
    const SavedRegion saved{region, rank};
    for (const TensorSpec* spec : tensors_by_tiling_[tiling]) (void)locate(*spec, saved);
  }
  for (const std::size_t shard : of_rank(rank).files) headers_.erase(shard);
}

}  // namespace stepwell
