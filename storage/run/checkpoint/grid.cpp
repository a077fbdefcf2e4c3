#include "storage/run/checkpoint/grid.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "base/error.h"

namespace stepwell {
namespace {

constexpr std::size_t kMaxRepeats = 64;

// Grids treat a flat range as a box of the flattened tensor.
Box as_box(const Region& region) {
  const auto* flat = std::get_if<FlatRange>(&region);
  return flat != nullptr ? Box{{flat->begin}, {flat->count}} : std::get<Box>(region);
}

Region like(const Region& kind, Box box) {
  if (std::holds_alternative<Box>(kind)) return box;
  return FlatRange{box.start[0], box.extent[0]};
}

// Joins grids that differ only in their rank and their place on `axis`, where both go up in steps.
Tiling join_along(Tiling tiling, std::size_t axis) {
  struct Place {
    std::int64_t start;
    Grid* grid;
  };
  Tiling joined;
  std::map<std::tuple<std::size_t, Box, std::vector<Repeat>>, std::vector<Place>> lines;
  for (Grid& grid : tiling) {
    Box box = as_box(grid.first);
    const std::int64_t start = axis < box.start.size() ? std::exchange(box.start[axis], 0) : 0;
    lines[{grid.first.index(), std::move(box), grid.repeats}].push_back({start, &grid});
  }
  for (auto& [key, line] : lines) {
    std::ranges::sort(line, {}, &Place::start);
    const auto step_to = [&line = line](std::size_t i) {
      return std::pair(line[i].start - line[i - 1].start,
                       line[i].grid->rank - line[i - 1].grid->rank);
    };
    for (std::size_t first = 0, end = 0; first < line.size(); first = end) {
      end = std::min(first + 2, line.size());
      while (end < line.size() && step_to(end) == step_to(first + 1)) ++end;
      Grid& grid = joined.emplace_back(*line[first].grid);
      if (end - first == 1) continue;
      const auto [step, rank_step] = step_to(first + 1);
      grid.repeats.push_back({axis, static_cast<std::int64_t>(end - first), step, rank_step});
    }
  }
  return joined;
}

class PieceSearch {
 public:
  PieceSearch(const Grid& grid, const Box& window, std::vector<SavedRegion>& found)
      : grid_(grid), window_(window), found_(found), piece_(as_box(grid.first)) {
    reach_ = piece_.extent;
    for (const Repeat& repeat : grid.repeats)
      reach_[repeat.axis] += (repeat.count - 1) * repeat.step;
  }

  // Goes through the first `depth` repeats of the piece in hand.
  void visit(std::size_t depth, int rank) {
    for (std::size_t d = 0; d < reach_.size(); ++d) {
      if (piece_.start[d] >= window_.start[d] + window_.extent[d] ||
          piece_.start[d] + reach_[d] <= window_.start[d]) {
        return;
      }
    }
    if (depth == 0) return found_.push_back({like(grid_.first, piece_), rank});
    const auto& [axis, count, step, rank_step] = grid_.repeats[depth - 1];
    const std::int64_t origin = piece_.start[axis];
    reach_[axis] -= (count - 1) * step;
    const std::int64_t short_by = window_.start[axis] - (origin + reach_[axis]);
    const std::int64_t end = window_.start[axis] + window_.extent[axis];
    for (std::int64_t i = short_by < 0 ? 0 : (short_by / step) + 1;
         i < count && origin + (i * step) < end; ++i) {
      piece_.start[axis] = origin + (i * step);
      visit(depth - 1, rank + static_cast<int>(i * rank_step));
    }
    piece_.start[axis] = origin;
    reach_[axis] += (count - 1) * step;
  }

 private:
  const Grid& grid_;
  const Box& window_;
  std::vector<SavedRegion>& found_;
  Box piece_;
  Shape reach_;  // the extent of the piece with the repeats that are left
};

// From the window's first element to its last.
Box flat_hull(const Shape& shape, const Box& window) {
  std::int64_t first = 0;
  std::int64_t last = 0;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    first = (first * shape[d]) + window.start[d];
    last = (last * shape[d]) + window.start[d] + window.extent[d] - 1;
  }
  return {{first}, {last - first + 1}};
}

// How many pieces the grid has; nothing if it leaves the tensor or the job's ranks.
std::optional<std::int64_t> count_pieces(const TensorSpec& spec, const Grid& grid, int ranks) {
  const Box first = as_box(grid.first);
  Shape room =
      std::holds_alternative<Box>(grid.first) ? spec.shape : Shape{element_count(spec.shape)};
  for (std::size_t d = 0; d < room.size(); ++d) room[d] -= first.start[d] + first.extent[d];
  std::int64_t lowest = grid.rank;
  std::int64_t highest = grid.rank;
  std::int64_t pieces = 1;
  if (grid.repeats.size() > kMaxRepeats) return std::nullopt;
  for (const auto& [axis, count, step, rank_step] : grid.repeats) {
    if (axis >= room.size() || count < 1 || count > kMaxPiecesOfTensor / pieces || step < 1 ||
        count - 1 > room[axis] / step) {
      return std::nullopt;
    }
    room[axis] -= (count - 1) * step;
    (rank_step < 0 ? lowest : highest) += (count - 1) * rank_step;
    pieces *= count;
  }
  return lowest >= 0 && highest < ranks ? std::optional(pieces) : std::nullopt;
}

}  // namespace

Tiling make_tiling(const std::vector<SavedRegion>& pieces) {
  Tiling tiling;
  std::size_t axes = 0;
  for (const auto& [region, rank] : pieces) {
    tiling.push_back({region, rank});
    const auto* box = std::get_if<Box>(&region);
    axes = std::max(axes, box != nullptr ? box->start.size() : 1);
  }
  // A mesh can cut one axis several times.
  for (std::size_t before = 0;
       tiling.size() > 1 && std::exchange(before, tiling.size()) != tiling.size();) {
    for (std::size_t axis = 0; axis < axes; ++axis) tiling = join_along(std::move(tiling), axis);
  }
  return tiling;
}

void check_grids(const TensorSpec& spec, const Tiling& tiling, int ranks) {
  check_region(spec, FlatRange{});
  std::int64_t elements_left = element_count(spec.shape);
  std::int64_t pieces_left = kMaxPiecesOfTensor;
  bool valid = true;
  for (const Grid& grid : tiling) {
    check_region(spec, grid.first);
    const std::int64_t each = element_count(as_box(grid.first).extent);
    const std::optional<std::int64_t> pieces = count_pieces(spec, grid, ranks);
    valid = pieces && each > 0 && *pieces <= std::min(pieces_left, elements_left / each);
    if (!valid) break;
    pieces_left -= *pieces;
    elements_left -= *pieces * each;
  }
  if (valid && elements_left == 0) return;
  throw invalid("the tiling of {} does not fill it with up to {} pieces from {} ranks",
                describe_tensor(spec), kMaxPiecesOfTensor, ranks);
}

std::vector<SavedRegion> find_pieces(const Shape& shape, const Tiling& tiling, const Box& window) {
  std::vector<SavedRegion> found;
  if (element_count(window.extent) == 0) return found;
  const Box hull = flat_hull(shape, window);
  for (const Grid& grid : tiling) {
    PieceSearch(grid, std::holds_alternative<Box>(grid.first) ? window : hull, found)
        .visit(grid.repeats.size(), grid.rank);
  }
  return found;
}

}  // namespace stepwell
