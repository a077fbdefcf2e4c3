#pragma once

#include <stepwell/keep.h>
#include <stepwell/tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/checkpoint_id.h"
#include "base/hash.h"

namespace stepwell {

inline constexpr std::uint64_t kHashBlockSize = kMiB;
inline constexpr std::uint64_t kMaxBlockSize = 64 * kMiB;
inline constexpr std::uint64_t kMaxManifestSize = kGiB;  // also of a table
// With more pieces of split tensors than this, a manifest does not list them.
inline constexpr std::size_t kMaxListedPieces = 16384;
inline constexpr std::string_view kManifestName = "manifest.json";

struct FileEntry {
  enum class Role { kModel, kState, kIndex, kSide, kTable };

  std::string path;  // relative to the run
  Role role = Role::kModel;
  std::uint64_t size = 0;
  std::uint64_t block_size = kHashBlockSize;
  std::vector<Hash> blocks;

  // The rest of `path` after the folder of the checkpoint that wrote the file.
  [[nodiscard]] std::string_view path_in_folder() const;

  bool operator==(const FileEntry&) const = default;
};

struct Box {
  Shape start;
  Shape extent;

  auto operator<=>(const Box&) const = default;
};

// Elements of the tensor in row-major order.
struct FlatRange {
  std::int64_t begin = 0;
  std::int64_t count = 0;

  auto operator<=>(const FlatRange&) const = default;
};

using Region = std::variant<Box, FlatRange>;

struct Piece {
  Region region;
  std::size_t file = 0;  // index into `files`
  std::uint64_t offset = 0;
};

// In format 2: `count` copies of what is there so far, each `step` further along `axis` and saved
// by a rank that is `rank_step` higher. A flat range has the one axis 0.
struct Repeat {
  std::size_t axis = 0;
  std::int64_t count = 1;
  std::int64_t step = 1;
  int rank_step = 0;

  auto operator<=>(const Repeat&) const = default;
};

struct Grid {
  Region first;
  int rank = 0;
  std::vector<Repeat> repeats{};

  auto operator<=>(const Grid&) const = default;
};

using Tiling = std::vector<Grid>;

struct PerRank {
  int rank = 0;
  OnResize on_resize = OnResize::kRefuse;

  bool operator==(const PerRank&) const = default;
};

// A tensor's key is its name and, for a per-rank value, its rank.
struct TensorSpec {
  std::string name;
  DType dtype = DType::kF32;
  Shape shape;  // global
  Section section = Section::kModel;
  std::vector<std::string> aliases;
  std::optional<PerRank> per_rank;

  bool operator==(const TensorSpec&) const = default;
};

struct TensorEntry {
  TensorSpec spec;
  std::vector<Piece> pieces;
  std::optional<std::size_t> tiling{};  // index into `tilings`, in the place of pieces
};

struct Manifest {
  std::string run_id;
  CheckpointId id;
  int ranks = 1;
  std::vector<FileEntry> files;
  std::vector<TensorEntry> tensors;
  Settings metadata;
  Metrics metrics;  // the job's own, so that a run whose log is lost still has them

  // Format 2 has a table for each rank, which lists its shards and its per-rank values.
  std::vector<Hash> rank_tables{};
  std::vector<Tiling> tilings{};
};

[[nodiscard]] FileEntry hash_file(std::string path, FileEntry::Role role, Bytes content);

// Both throw kInvalid, naming the first fault. `check_manifest` includes `check_files`.
void check_files(const std::vector<FileEntry>& files);
void check_manifest(const Manifest& manifest);

// Throws kInvalid past `kMaxManifestSize`.
void check_manifest_size(std::string_view text);

// "tensor 'w'", or "tensor 'rng' of rank 3".
[[nodiscard]] std::string describe_tensor(const TensorSpec& spec);

// "F32 [2, 4] in the model, tied to head".
[[nodiscard]] std::string describe_spec(const TensorSpec& spec);

// Throws kInvalid unless a tensor or an alias can have this name: UTF-8, 1 to 4,096 bytes, not
// "__metadata__" and not starting with "__stepwell__".
void check_tensor_name(std::string_view name);

// Throws kInvalid unless the region lies inside the tensor and starts and ends on whole bytes.
void check_region(const TensorSpec& spec, const Region& region);

// These two need a region that has passed `check_region`.
[[nodiscard]] std::uint64_t region_bytes(const TensorSpec& spec, const Region& region);
[[nodiscard]] bool is_whole(const TensorSpec& spec, const Region& region);

// Throws kInvalid, naming the gap or overlap, unless the regions cover the tensor exactly once and
// each starts and ends on whole bytes.
void check_tiling(const TensorSpec& spec, const std::vector<Region>& regions);

// The same for the part of the tensor inside `window`.
void check_tiling(const TensorSpec& spec, const std::vector<Region>& regions, const Box& window);

// Throws kInvalid unless `name` can be a side file: no folder, and none of stepwell's own names.
void check_side_file_name(std::string_view name);

// Whether stepwell writes files with this path inside a checkpoint's folder, side files aside.
[[nodiscard]] bool is_checkpoint_file(std::string_view path_in_folder);

}  // namespace stepwell
