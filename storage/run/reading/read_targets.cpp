#include "storage/run/reading/read_targets.h"

#include <algorithm>

namespace stepwell {
namespace {

std::uint64_t size_of(const TensorTarget& target) {
  return byte_size(target.into.dtype, target.into.shape);
}

void stream_to_gpu(CheckpointReader& reader, const std::vector<TensorTarget>& targets,
                   Uploader& uploader) {
  auto target = targets.begin();
  std::uint64_t done = 0;  // of that target
  while (target != targets.end()) {
    std::vector<CheckpointReader::Stretch> stretches;
    for (MutableBytes room = uploader.next_chunk(); !room.empty() && target != targets.end();) {
      const std::uint64_t size = std::min<std::uint64_t>(room.size(), size_of(*target) - done);
      stretches.push_back({&*target, done, room.first(size)});
      room = room.subspan(size);
      done += size;
      if (done < size_of(*target)) continue;
      ++target;
      done = 0;
    }
    reader.read_stretches(stretches);
    for (const auto& [of, offset, bytes] : stretches) {
      uploader.send(bytes, static_cast<std::byte*>(of->into.data) + offset);
    }
  }
  uploader.finish();
}

}  // namespace

void read_targets(CheckpointReader& reader, const std::vector<TensorTarget>& targets,
                  GpuStream stream, std::size_t chunk_bytes) {
  const auto on_gpu = [](const TensorTarget& target) { return target.into.device.is_gpu(); };
  if (std::ranges::none_of(targets, on_gpu)) return reader.read(targets);

  reader.check(targets);
  const Gpu gpu(std::ranges::find_if(targets, on_gpu)->into.device);
  std::vector<TensorTarget> for_host;
  std::vector<TensorTarget> for_gpu;
  std::uint64_t total = 0;
  for (const TensorTarget& target : targets) {
    if (!on_gpu(target)) {
      for_host.push_back(target);
    } else if (size_of(target) > 0) {
      gpu.check_holds(target.name, target.into);
      for_gpu.push_back(target);
      total += size_of(target);
    }
  }
  reader.read(for_host);
  Uploader uploader(gpu, std::min<std::uint64_t>(total, chunk_bytes), stream);
  stream_to_gpu(reader, for_gpu, uploader);
}

}  // namespace stepwell
