#include "storage/run/checkpoint/manifest.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "base/error.h"
#include "storage/run/checkpoint/grid.h"
#include "storage/stores/store.h"

namespace stepwell {
namespace {

constexpr std::string_view kSteps = "steps/";
constexpr std::size_t kMaxPath = 1024;

template <typename... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw invalid(format, std::forward<Args>(args)...);
}

void check_path(const FileEntry& file) {
  const std::string_view path = file.path;
  const std::size_t slash = path.find('/', kSteps.size());
  if (path.size() > kMaxPath || !is_valid_key(path) || !path.starts_with(kSteps) ||
      slash == std::string_view::npos ||
      !CheckpointId::parse(path.substr(kSteps.size(), slash - kSteps.size())) ||
      file.path_in_folder() == kManifestName) {
    refuse("'{}' is not a data file in a checkpoint's folder under steps/",
           printable(path.substr(0, kMaxPath)));
  }
  if (file.role == FileEntry::Role::kSide) check_side_file_name(file.path_in_folder());
}

// Names and aliases share one space. Only per-rank values repeat a name, once for each rank.
void check_names(const Manifest& manifest) {
  constexpr int kAllRanks = -1;
  std::vector<std::pair<std::string_view, int>> keys;
  keys.reserve(manifest.tensors.size());
  for (const auto& [spec, pieces, tiling] : manifest.tensors) {
    const int rank = spec.per_rank ? spec.per_rank->rank : kAllRanks;
    keys.emplace_back(spec.name, rank);
    for (const std::string& alias : spec.aliases) keys.emplace_back(alias, rank);
    if (spec.per_rank && (rank < 0 || rank >= manifest.ranks)) {
      refuse("there is a {}, but the job had {} ranks", describe_tensor(spec), manifest.ranks);
    }
  }
  std::sort(keys.begin(), keys.end());
  for (std::size_t i = 0; i < keys.size(); ++i) {
    check_tensor_name(keys[i].first);
    if (i > 0 && keys[i - 1].first == keys[i].first &&
        (keys[i - 1].second == keys[i].second || keys[i - 1].second == kAllRanks)) {
      refuse("the name '{}' is used twice among tensors and aliases; rename one",
             printable(keys[i].first));
    }
  }
}

struct Stretch {
  std::size_t file;
  std::uint64_t begin;
  std::uint64_t end;
  const TensorSpec* spec;
};

Stretch place_piece(const std::vector<FileEntry>& files, const TensorSpec& spec,
                    const Piece& piece) {
  if (piece.file >= files.size()) {
    refuse("a piece of {} lies in file {}, but there are {} files", describe_tensor(spec),
           piece.file, files.size());
  }
  const FileEntry& file = files[piece.file];
  // Evaluators fetch the model's files alone.
  if (file.role != FileEntry::Role::kModel &&
      (file.role != FileEntry::Role::kState || spec.section == Section::kModel)) {
    refuse("a piece of {} lies in {}, which is not a shard of its section", describe_tensor(spec),
           file.path);
  }
  const std::uint64_t size = region_bytes(spec, piece.region);
  if (piece.offset > file.size || size > file.size - piece.offset) {
    refuse("a piece of {} ({} bytes at {}) passes the end of {} ({} bytes)", describe_tensor(spec),
           size, piece.offset, file.path, file.size);
  }
  return {piece.file, piece.offset, piece.offset + size, &spec};
}

void check_tilings(const Manifest& manifest) {
  std::vector<const TensorSpec*> checked_for(manifest.tilings.size());
  for (const auto& [spec, pieces, tiling] : manifest.tensors) {
    if (!tiling) continue;
    if (*tiling >= manifest.tilings.size() || spec.per_rank) {
      refuse("{} cannot have tiling {} of {}", describe_tensor(spec), *tiling,
             manifest.tilings.size());
    }
    const TensorSpec* before = std::exchange(checked_for[*tiling], &spec);
    if (before != nullptr && before->shape == spec.shape && before->dtype == spec.dtype) continue;
    check_grids(spec, manifest.tilings[*tiling], manifest.ranks);
  }
}

void check_pieces(const Manifest& manifest) {
  std::vector<Stretch> stretches;
  std::vector<Region> regions;
  for (const auto& [spec, pieces, tiling] : manifest.tensors) {
    if (tiling) continue;
    regions.clear();
    for (const Piece& piece : pieces) regions.push_back(piece.region);
    check_tiling(spec, regions);
    for (const Piece& piece : pieces) {
      const Stretch stretch = place_piece(manifest.files, spec, piece);
      if (stretch.end > stretch.begin) stretches.push_back(stretch);
    }
  }
  std::sort(stretches.begin(), stretches.end(), [](const Stretch& a, const Stretch& b) {
    return std::tie(a.file, a.begin) < std::tie(b.file, b.begin);
  });
  const auto clash = std::adjacent_find(
      stretches.begin(), stretches.end(),
      [](const Stretch& a, const Stretch& b) { return a.file == b.file && a.end > b.begin; });
  if (clash != stretches.end()) {
    refuse("{} and {} share bytes of {}", describe_tensor(*clash->spec),
           describe_tensor(*(clash + 1)->spec), manifest.files[clash->file].path);
  }
}

}  // namespace

std::string_view FileEntry::path_in_folder() const {
  return std::string_view(path).substr(path.find('/', kSteps.size()) + 1);
}

FileEntry hash_file(std::string path, FileEntry::Role role, Bytes content) {
  FileEntry file{.path = std::move(path), .role = role, .size = content.size()};
  file.blocks.reserve(divide_up(file.size, file.block_size));
  for (std::uint64_t at = 0; at < file.size; at += file.block_size) {
    file.blocks.push_back(
        hash_bytes(content.subspan(at, std::min(file.block_size, file.size - at))));
  }
  return file;
}

void check_files(const std::vector<FileEntry>& files) {
  std::set<std::string_view> paths;
  std::set<std::string_view> side_names;
  for (const FileEntry& file : files) {
    check_path(file);
    if (!paths.insert(file.path).second ||
        (file.role == FileEntry::Role::kSide && !side_names.insert(file.path_in_folder()).second)) {
      refuse("the file {} is listed twice", file.path);
    }
    if (file.block_size == 0 || file.block_size > kMaxBlockSize) {
      refuse("{} has a block size of {}, which is not from 1 to {}", file.path, file.block_size,
             kMaxBlockSize);
    }
    if (file.blocks.size() != divide_up(file.size, file.block_size)) {
      refuse("{} has {} bytes in blocks of {}, but {} block hashes", file.path, file.size,
             file.block_size, file.blocks.size());
    }
    if (file.role == FileEntry::Role::kTable && file.size > kMaxManifestSize) {
      refuse("the table {} passes the limit of {}", file.path, format_bytes(kMaxManifestSize));
    }
  }
}

void check_manifest(const Manifest& manifest) {
  if (manifest.ranks < 1) refuse("a checkpoint cannot have {} ranks", manifest.ranks);
  check_files(manifest.files);
  check_names(manifest);
  check_tilings(manifest);
  check_pieces(manifest);
}

void check_manifest_size(std::string_view text) {
  if (text.size() <= kMaxManifestSize) return;
  refuse(
      "the checkpoint's manifest would have {}, and the limit is {}; keep large metadata in "
      "tensors or side files",
      format_bytes(text.size()), format_bytes(kMaxManifestSize));
}

}  // namespace stepwell
