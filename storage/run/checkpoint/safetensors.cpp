#include "storage/run/checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <tuple>
#include <unordered_set>

#include "base/error.h"
#include "storage/run/checkpoint/json_text.h"
#include "storage/run/checkpoint/large_json.h"

namespace stepwell {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are stored as they lie");

constexpr std::uint64_t kLengthSize = 8;
constexpr std::uint64_t kDataAlignment = 64;
constexpr std::size_t kShownOfName = 200;

[[noreturn]] void refuse(std::string_view why) {
  throw Error(ErrorCode::kDamaged, std::string(why));
}

[[noreturn]] void refuse_tensor(std::string_view name, std::string_view why) {
  refuse(fmt::format("'{}' {}", printable(name.substr(0, kShownOfName)), why));
}

Shape read_numbers(JsonView tensor, std::string_view key, std::string_view name) {
  simdjson::dom::array values;
  Shape numbers;
  bool valid = tensor.at_key(key).get(values) == simdjson::SUCCESS;
  if (valid) {
    for (const JsonView value : values) numbers.push_back(as_count(value).value_or(-1));
    valid = std::ranges::count(numbers, -1) == 0;
  }
  if (!valid) refuse_tensor(name, fmt::format("has no valid {}", key));
  return numbers;
}

SafetensorsHeader::Tensor read_tensor(std::string_view name, JsonView json) {
  std::string_view type;
  const bool typed = json.at_key("dtype").get(type) == simdjson::SUCCESS;
  const auto dtype = typed ? parse_dtype(type) : std::nullopt;
  if (!dtype) refuse_tensor(name, "has no known dtype");
  Shape shape = read_numbers(json, "shape", name);
  const Shape offsets = read_numbers(json, "data_offsets", name);
  if (offsets.size() != 2 ||
      offsets[1] - offsets[0] != static_cast<std::int64_t>(byte_size(*dtype, shape))) {
    refuse_tensor(name, "has data_offsets that do not fit its type and shape");
  }
  return {std::string(name), *dtype, std::move(shape), static_cast<std::uint64_t>(offsets[0]),
          static_cast<std::uint64_t>(offsets[1])};
}

Settings read_metadata(JsonView json) {
  Settings metadata;
  if (json.is_null()) return metadata;
  simdjson::dom::object fields;
  if (json.get(fields) != simdjson::SUCCESS) refuse("__metadata__ is not text by name");
  for (const auto [key, value] : fields) {
    if (!value.is_string()) refuse("__metadata__ is not text by name");
    metadata[std::string(key)] = value.get_string().value_unsafe();
  }
  return metadata;
}

SafetensorsHeader parse_header(std::string_view text, std::uint64_t data_size) {
  if (!text.starts_with('{')) refuse("its header does not start with '{'");
  const LargeJson json(std::string(text), ErrorCode::kDamaged, "its header");
  const simdjson::dom::object fields = json.root().get_object().value_unsafe();
  SafetensorsHeader header;
  header.size = kLengthSize + text.size();
  header.tensors.reserve(fields.size());
  std::unordered_set<std::string_view> names(fields.size());
  for (const auto [name, value] : fields) {
    if (!names.insert(name).second) refuse_tensor(name, "is listed twice");
    if (name == "__metadata__") {
      header.metadata = read_metadata(value);
    } else {
      header.tensors.push_back(read_tensor(name, value));
    }
  }
  std::sort(header.tensors.begin(), header.tensors.end(), [](const auto& a, const auto& b) {
    return std::tie(a.begin, a.end, a.name) < std::tie(b.begin, b.end, b.name);
  });
  std::uint64_t end = 0;
  for (const auto& tensor : header.tensors) {
    if (tensor.begin != end) refuse_tensor(tensor.name, "does not start where the one before ends");
    end = tensor.end;
  }
  if (end != data_size) {
    refuse(fmt::format("its tensors have {} bytes, but {} follow the header", end, data_size));
  }
  return header;
}

}  // namespace

std::string encode_safetensors_header(const SafetensorsHeader& header) {
  std::string text(kLengthSize, '\0');
  text +=
      fmt::format(R"({{"__metadata__":{{{}}})", json_list(header.metadata, [](const auto& item) {
                    return json_string(item.first) + ":" + json_string(item.second);
                  }));
  for (const auto& tensor : header.tensors) {
    text += fmt::format(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})",
                        json_string(tensor.name), dtype_name(tensor.dtype),
                        json_shape(tensor.shape), tensor.begin, tensor.end);
  }
  text += '}';
  text.resize(round_up(text.size(), kDataAlignment), ' ');
  const std::uint64_t length = text.size() - kLengthSize;
  if (length > kMaxSafetensorsHeader) {
    throw make_error(ErrorCode::kInvalid,
                     "{} tensors need a header of {} bytes, and safetensors allows {}; use more "
                     "shards, or fewer tensors or shorter names",
                     header.tensors.size(), length, kMaxSafetensorsHeader);
  }
  std::memcpy(text.data(), &length, kLengthSize);
  return text;
}

SafetensorsHeader read_safetensors_header(const ByteSource& file, std::string_view what) {
  std::uint64_t length = 0;
  if (file.size() >= kLengthSize) file.read_at(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length == 0 || length > kMaxSafetensorsHeader || length > file.size() - kLengthSize) {
    throw make_error(ErrorCode::kDamaged,
                     "{} is not valid safetensors: a file of {} bytes cannot have a header of {}",
                     what, file.size(), length);
  }
  std::string text(length, '\0');
  file.read_at(kLengthSize, std::as_writable_bytes(std::span(text)));
  try {
    return parse_header(text, file.size() - kLengthSize - length);
  } catch (const Error& error) {
    throw make_error(ErrorCode::kDamaged, "{} is not valid safetensors: {}", what, error.what());
  }
}

}  // namespace stepwell
