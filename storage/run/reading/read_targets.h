#pragma once

#include "device/uploader.h"
#include "storage/run/checkpoint/checkpoint_reader.h"

namespace stepwell {

// `reader.read`, for targets on the CPU and on one GPU. The latter go there a chunk at a time,
// after the work already on `stream`, and are complete on return.
void read_targets(CheckpointReader& reader, const std::vector<TensorTarget>& targets,
                  GpuStream stream, std::size_t chunk_bytes = Uploader::kLargestChunk);

}  // namespace stepwell
