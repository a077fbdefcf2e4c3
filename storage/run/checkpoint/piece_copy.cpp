#include "storage/run/checkpoint/piece_copy.h"

#include <algorithm>
#include <cstring>

namespace stepwell {
namespace {

std::int64_t bits_in(std::uint64_t bytes) { return static_cast<std::int64_t>(bytes * 8); }

std::optional<Box> intersect(const Box& a, const Box& b) {
  Box common = a;
  for (std::size_t d = 0; d < a.start.size(); ++d) {
    common.start[d] = std::max(a.start[d], b.start[d]);
    common.extent[d] =
        std::min(a.start[d] + a.extent[d], b.start[d] + b.extent[d]) - common.start[d];
    if (common.extent[d] <= 0) return std::nullopt;
  }
  return common;
}

}  // namespace

std::optional<PieceCopy> PieceCopy::plan(const TensorSpec& spec, const Piece& piece,
                                         const ReadDestination& destination) {
  // A flat range is the whole tensor with its ends cut off.
  const auto* flat = std::get_if<FlatRange>(&piece.region);
  const Box whole = flat != nullptr ? Box{Shape(spec.shape.size()), spec.shape} : Box{};
  const Box& source = flat != nullptr ? whole : std::get<Box>(piece.region);
  const auto common = intersect(source, destination.box);
  if (!common) return std::nullopt;

  const int bits = dtype_bits(spec.dtype);
  PieceCopy copy;
  copy.offset_ = piece.offset;
  copy.memory_ = destination.memory;
  copy.first_ = {flat != nullptr ? -flat->begin * bits : 0, -bits_in(destination.skip)};
  copy.lay_grid(source, destination.box, *common, bits);
  copy.low_ = std::max<std::int64_t>(0, copy.source_of(0));
  copy.high_ = std::min(bits_in(region_bytes(spec, piece.region)),
                        copy.source_of(bits_in(destination.memory.size())));
  if (copy.low_ >= copy.high_ || copy.next_wanted(copy.begin()) == copy.end()) return std::nullopt;
  return copy;
}

void PieceCopy::lay_grid(const Box& source, const Box& target, const Box& common, int bits) {
  Run step{bits, bits};
  length_ = bits;
  for (std::size_t d = common.start.size(); d-- > 0;) {
    first_.from += (common.start[d] - source.start[d]) * step.from;
    first_.to += (common.start[d] - target.start[d]) * step.to;
    if (length_ == step.from && length_ == step.to) {
      length_ *= common.extent[d];
    } else if (common.extent[d] > 1) {
      axes_.push_back({common.extent[d], step});
      runs_ *= common.extent[d];
    }
    step = {step.from * source.extent[d], step.to * target.extent[d]};
  }
}

PieceCopy::Run PieceCopy::run(std::int64_t index) const {
  Run found = first_;
  for (const Axis& axis : axes_) {
    const bool last = index < axis.count;  // spares most divisions
    const std::int64_t steps = last ? index : index % axis.count;
    found.from += steps * axis.step.from;
    found.to += steps * axis.step.to;
    if (last) break;
    index /= axis.count;
  }
  return found;
}

// The first run that ends after `position`, or `runs_`. Runs ascend on both sides.
std::int64_t PieceCopy::first_run_past(std::int64_t Run::* side, std::int64_t position) const {
  std::int64_t low = 0;
  std::int64_t high = runs_;
  while (low < high) {
    const std::int64_t middle = low + (high - low) / 2;
    if (run(middle).*side + length_ > position) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// Where the first bit comes from that goes to `to` or later; after the last run if none does.
std::int64_t PieceCopy::source_of(std::int64_t to) const {
  const std::int64_t index = first_run_past(&Run::to, to);
  if (index == runs_) return run(runs_ - 1).from + length_;
  const Run found = run(index);
  return found.from + std::max<std::int64_t>(0, to - found.to);
}

std::int64_t PieceCopy::to_position(std::uint64_t offset) const {
  return bits_in(std::clamp(offset, begin(), end()) - offset_);
}

std::uint64_t PieceCopy::next_wanted(std::uint64_t offset) const {
  const std::int64_t position = to_position(offset);
  const std::int64_t index = first_run_past(&Run::from, position);
  return index == runs_ ? end() : to_offset(std::clamp(run(index).from, position, high_));
}

std::byte* PieceCopy::place_of(std::uint64_t offset, std::uint64_t size) const {
  if (offset < begin() || offset + size > end()) return nullptr;
  const std::int64_t position = to_position(offset);
  const std::int64_t index = first_run_past(&Run::from, position);
  if (index == runs_) return nullptr;
  const Run found = run(index);
  if (found.from > position || position + bits_in(size) > found.from + length_) return nullptr;
  return memory_.data() + (found.to + (position - found.from)) / 8;
}

void PieceCopy::copy_from(std::uint64_t offset, Bytes window) const {
  const std::int64_t low = to_position(offset);
  const std::int64_t high = to_position(offset + window.size());
  if (low == high) return;
  for (std::int64_t index = first_run_past(&Run::from, low); index < runs_; ++index) {
    const Run found = run(index);
    if (found.from >= high) return;
    const std::int64_t from = std::max(found.from, low);
    const std::int64_t length = std::min(found.from + length_, high) - from;
    const std::byte* in = window.data() + (to_offset(from) - offset);
    std::byte* out = memory_.data() + (found.to + (from - found.from)) / 8;
    // The window may have been read straight into this very place.
    if (in != out) std::memmove(out, in, static_cast<std::size_t>(length / 8));
  }
}

}  // namespace stepwell
