// Whether regions lie inside a tensor and cover it exactly once.
#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/checkpoint/manifest.h"

namespace stepwell {
namespace {

std::int64_t region_elements(const Region& region) {
  const auto* box = std::get_if<Box>(&region);
  return box != nullptr ? element_count(box->extent) : std::get<FlatRange>(region).count;
}

std::string describe_region(const Region& region) {
  if (const auto* box = std::get_if<Box>(&region)) {
    return fmt::format("the box of {} at {}", format_shape(box->extent), format_shape(box->start));
  }
  const auto& flat = std::get<FlatRange>(region);
  return fmt::format("the range of {} elements from {}", flat.count, flat.begin);
}

bool lies_inside(const Shape& shape, const Region& region) {
  const auto fits = [](std::int64_t start, std::int64_t count, std::int64_t size) {
    return start >= 0 && count >= 0 && start <= size && count <= size - start;
  };
  if (const auto* flat = std::get_if<FlatRange>(&region)) {
    return fits(flat->begin, flat->count, element_count(shape));
  }
  const Box& box = std::get<Box>(region);
  if (box.start.size() != shape.size() || box.extent.size() != shape.size()) return false;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (!fits(box.start[d], box.extent[d], shape[d])) return false;
  }
  return true;
}

// Whether each stretch of the region that is contiguous in the tensor starts and ends on a byte.
bool on_whole_bytes(const Shape& shape, int bits, const Region& region) {
  if (bits % 8 == 0 || region_elements(region) == 0) return true;
  const auto whole = [&](std::int64_t elements) { return elements * bits % 8 == 0; };
  if (const auto* flat = std::get_if<FlatRange>(&region)) {
    return whole(flat->begin) && whole(flat->count);
  }
  const Box& box = std::get<Box>(region);
  std::int64_t stride = 1;
  std::int64_t first = 0;
  std::int64_t stretch = 1;
  for (std::size_t d = shape.size(); d-- > 0;) {
    if (stretch == stride) {
      stretch *= box.extent[d];
    } else if (box.extent[d] > 1 && !whole(stride)) {
      return false;
    }
    first += box.start[d] * stride;
    stride *= shape[d];
  }
  return whole(first) && whole(stretch);
}

Shape position_of(std::int64_t element, const Shape& shape) {
  Shape position(shape.size());
  for (std::size_t d = shape.size(); d-- > 0;) {
    position[d] = element % shape[d];
    element /= shape[d];
  }
  return position;
}

// Comparing boxes in pairs takes quadratic time. Instead each cell gets a pseudo-random weight, the
// product over its axes of mark(x + 1) - mark(x), modulo a prime. The weight of a box is then the
// product of mark(end) - mark(start), and regions tile a window just if their weights inside it add
// up to its own. The marks depend on the regions, and a wrong tiling passes one time in 2^56.
class Coverage {
 public:
  Coverage(Shape shape, const std::vector<Region>& regions)
      : shape_(std::move(shape)), regions_(regions) {
    Shape numbers = shape_;
    for (const Region& region : regions) {
      if (const auto* box = std::get_if<Box>(&region)) {
        numbers.insert(numbers.end(), box->start.begin(), box->start.end());
        numbers.insert(numbers.end(), box->extent.begin(), box->extent.end());
      } else {
        const auto& flat = std::get<FlatRange>(region);
        numbers.insert(numbers.end(), {-1, flat.begin, flat.count});
      }
    }
    seed_ = hash_bytes(std::as_bytes(std::span(numbers)));
  }

  // An element, in row-major order, that is not covered exactly once.
  [[nodiscard]] std::optional<std::int64_t> find_fault(Box window) const {
    if (tiles(window)) return std::nullopt;
    std::int64_t element = 0;
    for (std::size_t d = 0; d < shape_.size(); ++d) {
      while (window.extent[d] > 1) {
        const std::int64_t both = window.extent[d];
        window.extent[d] = both / 2;
        if (!tiles(window)) continue;
        window.start[d] += both / 2;
        window.extent[d] = both - both / 2;
      }
      element = element * shape_[d] + window.start[d];
    }
    return element;
  }

 private:
  static constexpr std::uint64_t kPrime = (std::uint64_t{1} << 61) - 1;

  static std::uint64_t times(std::uint64_t a, std::uint64_t b) {
    return static_cast<std::uint64_t>(static_cast<__uint128_t>(a) * b % kPrime);
  }

  [[nodiscard]] std::uint64_t mark(std::size_t axis, std::int64_t at) const {
    const std::array<std::uint64_t, 4> input{seed_.high, seed_.low, axis,
                                             static_cast<std::uint64_t>(at)};
    return hash_bytes(std::as_bytes(std::span(input))).low % kPrime;
  }

  [[nodiscard]] std::uint64_t span_weight(const Box& window, std::size_t axis, std::int64_t begin,
                                          std::int64_t end) const {
    begin = std::max(begin, window.start[axis]);
    end = std::min(end, window.start[axis] + window.extent[axis]);
    return begin < end ? (mark(axis, end) + kPrime - mark(axis, begin)) % kPrime : 0;
  }

  [[nodiscard]] std::uint64_t box_weight(const Box& window, const Box& box) const {
    std::uint64_t weight = 1;
    for (std::size_t d = 0; d < shape_.size() && weight != 0; ++d) {
      weight = times(weight, span_weight(window, d, box.start[d], box.start[d] + box.extent[d]));
    }
    return weight;
  }

  // Of the first `count` elements in row-major order.
  [[nodiscard]] std::uint64_t prefix_weight(const Box& window, std::int64_t count) const {
    std::uint64_t prefix = 0;  // both within the axes after d
    std::uint64_t full = 1;
    for (std::size_t d = shape_.size(); d-- > 0;) {
      const std::int64_t at = count % shape_[d];
      count /= shape_[d];
      prefix = (times(span_weight(window, d, 0, at), full) +
                times(span_weight(window, d, at, at + 1), prefix)) %
               kPrime;
      full = times(full, span_weight(window, d, 0, shape_[d]));
    }
    return count > 0 ? full : prefix;
  }

  [[nodiscard]] bool tiles(const Box& window) const {
    std::uint64_t sum = 0;
    for (const Region& region : regions_) {
      if (const auto* flat = std::get_if<FlatRange>(&region)) {
        sum += prefix_weight(window, flat->begin + flat->count) + kPrime -
               prefix_weight(window, flat->begin);
      } else {
        sum += box_weight(window, std::get<Box>(region));
      }
      sum %= kPrime;
    }
    return sum == box_weight(window, window);
  }

  Shape shape_;
  const std::vector<Region>& regions_;
  Hash seed_;
};

bool holds(const Region& region, std::int64_t element, const Shape& position) {
  if (const auto* flat = std::get_if<FlatRange>(&region)) {
    return element >= flat->begin && element - flat->begin < flat->count;
  }
  const Box& box = std::get<Box>(region);
  for (std::size_t d = 0; d < position.size(); ++d) {
    if (position[d] < box.start[d] || position[d] - box.start[d] >= box.extent[d]) return false;
  }
  return true;
}

void check_shape(const TensorSpec& spec) {
  try {
    (void)byte_size(spec.dtype, spec.shape);
  } catch (const Error& error) {
    throw invalid("{}: {}", describe_tensor(spec), error.what());
  }
}

}  // namespace

void check_region(const TensorSpec& spec, const Region& region) {
  check_shape(spec);
  if (!lies_inside(spec.shape, region)) {
    throw invalid("{} lies outside {}, whose shape is {}", describe_region(region),
                  describe_tensor(spec), format_shape(spec.shape));
  }
  if (!on_whole_bytes(spec.shape, dtype_bits(spec.dtype), region)) {
    throw invalid("{} splits a byte of {}, which is {} of shape {}; cut it at whole bytes",
                  describe_region(region), describe_tensor(spec), dtype_name(spec.dtype),
                  format_shape(spec.shape));
  }
}

std::uint64_t region_bytes(const TensorSpec& spec, const Region& region) {
  return static_cast<std::uint64_t>(region_elements(region) * dtype_bits(spec.dtype) / 8);
}

bool is_whole(const TensorSpec& spec, const Region& region) {
  return region_elements(region) == element_count(spec.shape);
}

void check_tiling(const TensorSpec& spec, const std::vector<Region>& regions) {
  check_tiling(spec, regions, {Shape(spec.shape.size()), spec.shape});
}

void check_tiling(const TensorSpec& spec, const std::vector<Region>& regions, const Box& window) {
  check_shape(spec);
  for (const Region& region : regions) check_region(spec, region);
  if (element_count(window.extent) == 0) return;
  if (regions.size() == 1 && (is_whole(spec, regions[0]) || regions[0] == Region(window))) return;
  const auto fault = Coverage(spec.shape, regions).find_fault(window);
  if (!fault) return;
  const Shape position = position_of(*fault, spec.shape);
  std::vector<std::string> holders;
  for (const Region& region : regions) {
    if (holds(region, *fault, position)) holders.push_back(describe_region(region));
  }
  throw make_error(
      ErrorCode::kInvalid,
      "the pieces of {} (shape {}) {} at element {}{}; they must hold each element exactly once",
      describe_tensor(spec), format_shape(spec.shape), holders.empty() ? "leave a gap" : "overlap",
      format_shape(position), holders.empty() ? "" : ", which is in " + join(holders, " and ", 3));
}

}  // namespace stepwell
