#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "storage/run/checkpoint/manifest.h"

namespace stepwell {

// Memory for a box of a tensor: `memory` is the box's row-major bytes from `skip` on.
struct ReadDestination {
  Box box;
  std::uint64_t skip = 0;
  MutableBytes memory;
};

// The bytes of one stored piece that one destination wants: runs of one length on a regular grid,
// computed on demand, so a column of a huge matrix costs no memory. Offsets are in the file.
class PieceCopy {
 public:
  // Nothing if the two have no byte in common.
  [[nodiscard]] static std::optional<PieceCopy> plan(const TensorSpec& spec, const Piece& piece,
                                                     const ReadDestination& destination);

  // For a copy that was planned before its piece's offset was known.
  void set_piece_offset(std::uint64_t offset) { offset_ = offset; }

  // All wanted bytes lie between these.
  [[nodiscard]] std::uint64_t begin() const { return to_offset(low_); }
  [[nodiscard]] std::uint64_t end() const { return to_offset(high_); }

  // The first wanted byte from `offset` on, or `end()`.
  [[nodiscard]] std::uint64_t next_wanted(std::uint64_t offset) const;

  // Where these bytes go, if they are all in one run; otherwise null.
  [[nodiscard]] std::byte* place_of(std::uint64_t offset, std::uint64_t size) const;

  // All of the destination's, which other pieces may help to fill.
  [[nodiscard]] MutableBytes memory() const { return memory_; }

  // Delivers what is wanted of `window`, which is the file's content at `offset`.
  void copy_from(std::uint64_t offset, Bytes window) const;

 private:
  // Positions count bits, for the packed types: `from` in the piece and `to` in the memory. They
  // are negative for what lies before either.
  struct Run {
    std::int64_t from = 0;
    std::int64_t to = 0;
  };
  struct Axis {
    std::int64_t count = 0;
    Run step;
  };

  void lay_grid(const Box& source, const Box& target, const Box& common, int bits);
  [[nodiscard]] Run run(std::int64_t index) const;
  [[nodiscard]] std::int64_t first_run_past(std::int64_t Run::* side, std::int64_t position) const;
  [[nodiscard]] std::int64_t source_of(std::int64_t to) const;
  [[nodiscard]] std::int64_t to_position(std::uint64_t offset) const;
  [[nodiscard]] std::uint64_t to_offset(std::int64_t position) const {
    return offset_ + static_cast<std::uint64_t>(position / 8);
  }

  Run first_;
  std::vector<Axis> axes_;  // the fastest first
  std::int64_t runs_ = 1;
  std::int64_t length_ = 0;
  std::int64_t low_ = 0;  // runs are cut to these positions in the piece
  std::int64_t high_ = 0;
  std::uint64_t offset_ = 0;
  MutableBytes memory_;
};

}  // namespace stepwell
