#pragma once

#include "storage/run/checkpoint/manifest.h"

// Format 2 says which rank saved each piece with grids, so that a regular tiling is a few numbers.
namespace stepwell {

inline constexpr std::int64_t kMaxPiecesOfTensor = std::int64_t{1} << 23U;

struct SavedRegion {
  Region region;
  int rank = 0;

  auto operator<=>(const SavedRegion&) const = default;
};

// Finds the grids in a tensor's pieces, none of which is empty.
[[nodiscard]] Tiling make_tiling(const std::vector<SavedRegion>& pieces);

// Throws kInvalid unless the grids lie inside the tensor, name ranks below `ranks`, and have as
// many elements as the tensor. It takes no longer for many pieces, and so cannot see an overlap.
void check_grids(const TensorSpec& spec, const Tiling& tiling, int ranks);

// The pieces that reach into `window`, and maybe some flat ranges that only pass it. Needs a tiling
// that has passed `check_grids`; the time goes by the grids and by what it finds.
[[nodiscard]] std::vector<SavedRegion> find_pieces(const Shape& shape, const Tiling& tiling,
                                                   const Box& window);

}  // namespace stepwell
