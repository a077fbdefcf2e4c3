#include <stepwell/tensor.h>

#include <array>

#include "base/error.h"
#include "base/text.h"

namespace stepwell {
namespace {

struct DTypeFacts {
  std::string_view name;
  int bits;
};

// In the order of the enumeration.
constexpr std::array<DTypeFacts, 22> kDTypes{{
    {"BOOL", 8},    {"U8", 8},      {"I8", 8},          {"U16", 16},        {"I16", 16},
    {"U32", 32},    {"I32", 32},    {"U64", 64},        {"I64", 64},        {"F16", 16},
    {"BF16", 16},   {"F32", 32},    {"F64", 64},        {"C64", 64},        {"F8_E4M3", 8},
    {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F6_E2M3", 6},
    {"F6_E3M2", 6}, {"F4", 4},
}};
static_assert(kDTypes.size() == static_cast<std::size_t>(DType::kF4) + 1);

constexpr std::size_t kMaxDimensions = 32;
// Leaves room to count bits without overflow.
constexpr std::int64_t kMaxElements = std::int64_t{1} << 56;

}  // namespace

std::string_view dtype_name(DType dtype) noexcept {
  return kDTypes[static_cast<std::size_t>(dtype)].name;
}

int dtype_bits(DType dtype) noexcept { return kDTypes[static_cast<std::size_t>(dtype)].bits; }

std::optional<DType> parse_dtype(std::string_view name) noexcept {
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

std::int64_t element_count(const Shape& shape) {
  if (shape.size() > kMaxDimensions) {
    throw invalid("a tensor has {} dimensions; the limit is {}", shape.size(), kMaxDimensions);
  }
  // Zeros are left out of the product, so that an empty tensor's strides cannot overflow either.
  std::int64_t product = 1;
  bool empty = false;
  for (const std::int64_t size : shape) {
    empty = empty || size == 0;
    if (size < 0 || (size > 0 && __builtin_mul_overflow(product, size, &product)) ||
        product > kMaxElements) {
      throw invalid("{} is not a possible shape", format_shape(shape));
    }
  }
  return empty ? 0 : product;
}

std::uint64_t byte_size(DType dtype, const Shape& shape) {
  const auto bits = static_cast<std::uint64_t>(element_count(shape) * dtype_bits(dtype));
  if (bits % 8 != 0) {
    throw invalid("a {} tensor of shape {} does not fill whole bytes", dtype_name(dtype),
                  format_shape(shape));
  }
  return bits / 8;
}

}  // namespace stepwell
