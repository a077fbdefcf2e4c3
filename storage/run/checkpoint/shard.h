#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "storage/run/checkpoint/file_writer.h"

namespace stepwell {

struct ShardItem {
  TensorSpec spec;
  Region region;
};

// The bytes of one safetensors file: `header`, then the items with no gap between them.
struct ShardLayout {
  std::string path_in_folder;
  Section section = Section::kModel;
  std::string header;  // the length and the JSON, padded so that data starts 64-byte aligned
  std::vector<ShardItem> items;
  std::vector<std::uint64_t> offsets;  // in the file, by item
  std::uint64_t size = 0;
};

// Lays out file `number` (from 1) of the `count` that a checkpoint has for `section`. Items keep
// their indexes, but wider types come first in the file, so that every item is aligned.
[[nodiscard]] ShardLayout lay_out_shard(Section section, int number, int count,
                                        std::vector<ShardItem> items);

struct ShardImage {
  const ShardLayout* layout = nullptr;
  const ByteSource* content = nullptr;  // the whole file
  FileWriter::Inspect inspect{};
  std::span<const Hash> known{};
};

// What only rank 0 adds to a checkpoint.
struct CheckpointExtras {
  Settings metadata;
  Metrics metrics;
  Settings side_files;  // content by name; any bytes
};

// Hashes and durably writes one rank's files, side files included, and returns its report for the
// elected writer: its part of the manifest, whose first files are the images. After a failure it
// removes those files before it throws.
[[nodiscard]] Manifest write_shards(Store& store, FileWriter& writer, const CheckpointId& id,
                                    const std::vector<ShardImage>& images,
                                    const CheckpointExtras& extras);

}  // namespace stepwell
