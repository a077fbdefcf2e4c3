#pragma once

#include <list>
#include <string>
#include <vector>

#include "storage/run/checkpoint/manifest_json.h"
#include "storage/run/checkpoint/seal.h"
#include "storage/run/checkpoint/shard.h"

namespace stepwell::test {

inline constexpr std::int64_t kSmallTensorSize = 16;

// Writes one rank's files, and returns its report.
inline std::string write_files(Store& store, const CheckpointId& id,
                               std::span<const ShardLayout> layouts,
                               const std::vector<std::string>& files,
                               const CheckpointExtras& extras) {
  std::list<MemorySource> contents;
  std::vector<ShardImage> images;
  images.reserve(files.size());
  for (const std::string& file : files) {
    images.push_back({&layouts[images.size()], &contents.emplace_back(bytes_of(file))});
  }
  FileWriter writer;
  return encode_report(write_shards(store, writer, id, images, extras));
}

// Writes and seals a checkpoint, short of the log. It has two F32 vectors: "weight" in the model,
// every element the step, and "moment" in the state, every element minus the step.
inline entry::Publish write_small_checkpoint(Store& store, const Env& env,
                                             const std::string& run_id, const CheckpointId& id,
                                             const CheckpointExtras& extras = {}) {
  const Shape shape{kSmallTensorSize};
  std::vector<ShardLayout> layouts;
  std::vector<std::string> files;
  for (const Section section : {Section::kModel, Section::kState}) {
    const bool model = section == Section::kModel;
    const TensorSpec spec{model ? "weight" : "moment", DType::kF32, shape, section};
    layouts.push_back(lay_out_shard(section, 1, 1, {{spec, Box{{0}, shape}}}));
    const std::vector values(kSmallTensorSize, static_cast<float>(model ? id.step : -id.step));
    files.push_back(layouts.back().header + std::string(text_of(std::as_bytes(std::span(values)))));
  }
  const std::string report = write_files(store, id, layouts, files, extras);
  return seal_checkpoint(store, env, {run_id, id, {report}, 0});
}

}  // namespace stepwell::test
