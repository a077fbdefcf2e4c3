#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "storage/run/checkpoint/checkpoint_reader.h"

namespace stepwell {

[[nodiscard]] bool is_of_the_model(const TensorSpec& spec);

// A safetensors file of whole model tensors, put together from verified pieces as it is read.
struct JoinedFile {
  std::string name;
  std::vector<std::size_t> tensors;  // indexes into the manifest's
  std::unique_ptr<ByteSource> content;
};

// The model in files of up to `max_size`, but for a larger tensor, which gets a file of its own.
// None if there is no model. Equal weights give equal files however they were sharded. The files
// use `reader` and `clock`, through which a read can be interrupted.
[[nodiscard]] std::vector<JoinedFile> join_model(CheckpointReader& reader, const Clock& clock,
                                                 std::optional<std::uint64_t> max_size = {});

// The text of their model.safetensors.index.json.
[[nodiscard]] std::string joined_index(const Manifest& manifest,
                                       const std::vector<JoinedFile>& files);

}  // namespace stepwell
