#include "models/array.h"

#include <fmt/ranges.h>
#include <libdeflate.h>
#include <stepwell/text.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>

#include "base/bytes.h"
#include "base/error.h"

namespace stepwell::models {
namespace {

constexpr std::size_t kMaxDimensions = 32;
constexpr std::size_t kMaxNpyHeader = 65536;
constexpr std::string_view kNpyMagic = "\x93NUMPY";

template <typename T>
T load(const std::byte* source, bool big_endian) {
  std::array<std::byte, sizeof(T)> bytes{};
  std::memcpy(bytes.data(), source, sizeof(T));
  if (big_endian != (std::endian::native == std::endian::big)) std::ranges::reverse(bytes);
  return std::bit_cast<T>(bytes);
}

void need_header(std::span<const std::byte> file, std::size_t size) {
  if (file.size() < size) throw invalid("is truncated inside its header; copy or fetch it again");
}

Array with_data(Array array, std::span<const std::byte> data) {
  if (array.shape.size() > kMaxDimensions) {
    throw invalid("has {} dimensions; the limit is {}", array.shape.size(), kMaxDimensions);
  }
  auto size = static_cast<std::uint64_t>(dtype_bits(array.dtype) / 8);
  for (const std::int64_t extent : array.shape) {
    if (extent == 0) throw invalid("holds no values: its shape is {}", array.shape);
    if (static_cast<std::uint64_t>(extent) > kMaxDataBytes / size) {
      throw invalid("claims the shape {}, which is over the limit of {} a file", array.shape,
                    format_bytes(kMaxDataBytes));
    }
    size *= static_cast<std::uint64_t>(extent);
  }
  if (data.size() != size) {
    throw invalid(
        "is {}: its shape {} needs {} bytes of data and it has {}; copy or fetch it again",
        data.size() < size ? "truncated" : "too long", array.shape, size, data.size());
  }
  array.data = data;
  return array;
}

Error bad_npy_header(std::string_view key) {
  return invalid("has no readable '{}' in its NPY header; write it again with numpy.save", key);
}

void skip(std::string_view& text, std::string_view characters) {
  text.remove_prefix(std::min(text.find_first_not_of(characters), text.size()));
}

// What follows `'key':` in the header, which is a Python dictionary.
std::string_view npy_field(std::string_view header, std::string_view key) {
  const std::size_t at = header.find(key);
  if (at == std::string_view::npos) throw bad_npy_header(key);
  header.remove_prefix(at + key.size());
  skip(header, "'\" ");
  if (!header.starts_with(':')) throw bad_npy_header(key);
  skip(header, ": ");
  return header;
}

void read_npy_type(std::string_view text, Array& array) {
  static const std::map<std::string_view, DType> types{
      {"b1", DType::kBool}, {"u1", DType::kU8},  {"i1", DType::kI8},  {"u2", DType::kU16},
      {"i2", DType::kI16},  {"u4", DType::kU32}, {"i4", DType::kI32}, {"u8", DType::kU64},
      {"i8", DType::kI64},  {"f2", DType::kF16}, {"f4", DType::kF32}, {"f8", DType::kF64}};
  if (text.starts_with('[')) {
    throw invalid("holds records with named fields; save one plain array of numbers");
  }
  skip(text, "'\"");
  const std::string_view name =
      text.substr(0, std::min<std::size_t>(text.find_first_of("'\""), 16));
  array.big_endian = name.starts_with('>');
  std::string_view code = name;
  skip(code, "<>|=");
  if (code.starts_with('O')) {
    throw invalid(
        "holds pickled Python objects, which are never loaded; save numbers, as with "
        "numpy.save(path, numpy.stack(rows).astype('float32'))");
  }
  const auto type = types.find(code);
  if (type == types.end()) {
    throw invalid("has the NumPy type '{}'; save integers or floats, as with .astype('float32')",
                  printable(name));
  }
  array.dtype = type->second;
}

Shape read_npy_shape(std::string_view text) {
  if (!text.starts_with('(')) throw bad_npy_header("shape");
  Shape shape;
  // Python 2 wrote an L after each number.
  for (skip(text, "( "); !text.starts_with(')'); skip(text, "L, ")) {
    std::int64_t extent = 0;
    const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), extent);
    if (failure != std::errc() || extent < 0) throw bad_npy_header("shape");
    text.remove_prefix(static_cast<std::size_t>(end - text.data()));
    shape.push_back(extent);
  }
  return shape;
}

struct Half {
  std::uint16_t bits;

  explicit operator double() const {
    const int exponent = (bits >> 10) & 31;
    const int fraction = bits & 1023;
    double value =
        exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 1024, exponent - 25);
    if (exponent == 31) value = fraction == 0 ? HUGE_VAL : std::numeric_limits<double>::quiet_NaN();
    return (bits >> 15) != 0 ? -value : value;
  }
};

template <typename In, typename Out>
void convert_from(const Array& array, std::span<Out> out) {
  for (std::size_t i = 0; i < out.size(); ++i) {
    const In value = load<In>(&array.data[i * sizeof(In)], array.big_endian);
    out[i] = static_cast<Out>(static_cast<double>(value));
  }
}

template <typename Out>
void convert_to(const Array& array, std::span<Out> out) {
  switch (array.dtype) {
    case DType::kBool:
    case DType::kU8:
      return convert_from<std::uint8_t>(array, out);
    case DType::kI8:
      return convert_from<std::int8_t>(array, out);
    case DType::kU16:
      return convert_from<std::uint16_t>(array, out);
    case DType::kI16:
      return convert_from<std::int16_t>(array, out);
    case DType::kU32:
      return convert_from<std::uint32_t>(array, out);
    case DType::kI32:
      return convert_from<std::int32_t>(array, out);
    case DType::kU64:
      return convert_from<std::uint64_t>(array, out);
    case DType::kI64:
      return convert_from<std::int64_t>(array, out);
    case DType::kF16:
      return convert_from<Half>(array, out);
    case DType::kF32:
      return convert_from<float>(array, out);
    case DType::kF64:
      return convert_from<double>(array, out);
    default:
      throw invalid("has values of type {}, which cannot be read", dtype_name(array.dtype));
  }
}

}  // namespace

bool is_gzip(std::span<const std::byte> file) { return text_of(file).starts_with("\x1f\x8b"); }

Bytes gunzip(std::span<const std::byte> file) {
  constexpr std::size_t kSmallest = 18;
  constexpr std::size_t kBestRatio = 1032;
  need_header(file, kSmallest);
  const std::unique_ptr<libdeflate_decompressor, decltype(&libdeflate_free_decompressor)> inflater(
      libdeflate_alloc_decompressor(), libdeflate_free_decompressor);
  if (!inflater) throw std::bad_alloc();

  // The size at the file's end is only a hint: it is modulo 4 GiB, and of the last member alone.
  const std::size_t most = std::min<std::uint64_t>(file.size() * kBestRatio, kMaxDataBytes);
  Bytes out(std::min<std::size_t>(load<std::uint32_t>(file.last(4).data(), false), most));
  std::size_t filled = 0;
  while (text_of(file).find_first_not_of('\0') != std::string_view::npos) {
    const std::span<std::byte> room = out.span().subspan(filled);
    std::size_t read = 0;
    std::size_t written = 0;
    const libdeflate_result result = libdeflate_gzip_decompress_ex(
        inflater.get(), file.data(), file.size(), room.data(), room.size(), &read, &written);
    if (result == LIBDEFLATE_SUCCESS) {
      file = file.subspan(read);
      filled += written;
    } else if (result == LIBDEFLATE_INSUFFICIENT_SPACE && out.span().size() < most) {
      Bytes larger(std::min(2 * (out.span().size() + file.size()), most));
      std::ranges::copy(out.span().first(filled), larger.span().begin());
      out = std::move(larger);
    } else if (result == LIBDEFLATE_INSUFFICIENT_SPACE && most == kMaxDataBytes) {
      throw invalid("unpacks to more than the limit of {} a file", format_bytes(kMaxDataBytes));
    } else {
      throw invalid("is a truncated or damaged gzip file; copy or fetch it again");
    }
  }
  out.shrink(filled);
  return out;
}

Array parse_idx(std::span<const std::byte> file) {
  static const std::map<std::uint32_t, DType> types{{0x08, DType::kU8},  {0x09, DType::kI8},
                                                    {0x0B, DType::kI16}, {0x0C, DType::kI32},
                                                    {0x0D, DType::kF32}, {0x0E, DType::kF64}};
  need_header(file, 4);
  const auto type = types.find(load<std::uint32_t>(file.data(), true) >> 8U);
  if (type == types.end())
    throw invalid("is not an IDX or NPY file; write an array with numpy.save");
  Array array{.dtype = type->second, .big_endian = true};
  const std::size_t header = 4 + 4 * std::to_integer<std::size_t>(file[3]);
  need_header(file, header);
  for (std::size_t at = 4; at < header; at += 4) {
    array.shape.push_back(load<std::uint32_t>(&file[at], true));
  }
  return with_data(std::move(array), file.subspan(header));
}

Array parse_npy(std::span<const std::byte> file) {
  need_header(file, 12);
  if (!text_of(file).starts_with(kNpyMagic)) throw invalid("is not an NPY file");
  const int major = std::to_integer<int>(file[6]);
  if (major < 1 || major > 3) throw invalid("has NPY version {}; 1 to 3 can be read", major);
  const std::size_t start = major == 1 ? 10 : 12;
  const std::size_t length =
      major == 1 ? load<std::uint16_t>(&file[8], false) : load<std::uint32_t>(&file[8], false);
  if (length > kMaxNpyHeader) {
    throw invalid("has an NPY header of {} bytes; the limit is {}", length, kMaxNpyHeader);
  }
  need_header(file, start + length);
  const std::string_view header = text_of(file.subspan(start, length));

  Array array;
  read_npy_type(npy_field(header, "descr"), array);
  const std::string_view order = npy_field(header, "fortran_order");
  array.column_major = order.starts_with("True");
  if (!array.column_major && !order.starts_with("False")) throw bad_npy_header("fortran_order");
  array.shape = read_npy_shape(npy_field(header, "shape"));
  return with_data(std::move(array), file.subspan(start + length));
}

Array parse_array(std::span<const std::byte> file) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 7> kLookalikes{
      {{"PK\3\4", "is a zip archive, such as .npz; unzip it and name the .npy files inside"},
       {"\x80", "is a Python pickle, which is never loaded; write the array with numpy.save"},
       {"\x89HDF", "is an HDF5 file; write the array with numpy.save"},
       {"\xfd\x37zXZ", "is compressed with xz; unpack it, or use gzip"},
       {"BZh", "is compressed with bzip2; unpack it, or use gzip"},
       {"\x28\xb5\x2f\xfd", "is compressed with zstd; unpack it, or use gzip"},
       {"version https://git-lfs", "is a Git LFS pointer; fetch the data with `git lfs pull`"}}};
  const std::string_view text = text_of(file);
  if (text.empty()) throw invalid("is empty; copy or fetch it again");
  for (const auto& [magic, advice] : kLookalikes) {
    if (text.starts_with(magic)) throw invalid("{}", advice);
  }
  return text.starts_with(kNpyMagic) ? parse_npy(file) : parse_idx(file);
}

Bytes to_row_major(const Array& array) {
  const auto size = static_cast<std::size_t>(dtype_bits(array.dtype) / 8);
  const std::size_t rank = array.shape.size();
  std::array<std::int64_t, kMaxDimensions + 1> stride{static_cast<std::int64_t>(size)};
  for (std::size_t d = 0; d < rank; ++d) stride.at(d + 1) = stride.at(d) * array.shape[d];

  Bytes out(array.data.size());
  std::array<std::int64_t, kMaxDimensions> index{};
  std::int64_t source = 0;
  for (std::size_t target = 0; target < array.data.size(); target += size) {
    std::memcpy(&out.span()[target], array.data.data() + source, size);
    for (std::size_t d = rank; d-- > 0;) {
      source += stride[d];
      if (++index[d] < array.shape[d]) break;
      source -= stride[d + 1];
      index[d] = 0;
    }
  }
  return out;
}

void convert(const Array& array, std::span<float> out) { convert_to(array, out); }
void convert(const Array& array, std::span<double> out) { convert_to(array, out); }

}  // namespace stepwell::models
