#pragma once

#include <stepwell/keep.h>
#include <stepwell/tensor.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "storage/stores/store.h"

// The header of a safetensors file: 8 bytes of length, then JSON.
namespace stepwell {

// The format's own limit on the JSON.
inline constexpr std::uint64_t kMaxSafetensorsHeader = 100'000'000;

struct SafetensorsHeader {
  struct Tensor {
    std::string name;
    DType dtype = DType::kF32;
    Shape shape;
    std::uint64_t begin = 0;  // counted from the header's end
    std::uint64_t end = 0;
  };

  std::vector<Tensor> tensors;  // in the order of their bytes
  Settings metadata;
  std::uint64_t size = 0;  // with the length in front; only reading sets it
};

// Padded to a multiple of 64 bytes. Throws kInvalid past the format's limit.
[[nodiscard]] std::string encode_safetensors_header(const SafetensorsHeader& header);

// Throws kDamaged, naming `what`, unless the header is well formed and its tensors fill the rest of
// the file with no gap or overlap.
[[nodiscard]] SafetensorsHeader read_safetensors_header(const ByteSource& file,
                                                        std::string_view what);

}  // namespace stepwell
