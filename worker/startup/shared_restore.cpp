#include "worker/startup/shared_restore.h"

#include "storage/run/reading/read_targets.h"
#include "worker/startup/typed_round.h"

namespace stepwell {
namespace {

constexpr std::uint64_t kBytesInPass = 128 * kMiB;

std::uint64_t bytes_in(const TensorTarget& target) {
  return byte_size(target.into.dtype, target.into.shape);
}

// Halves a target until it is well below a pass, as far as it can be cut at whole bytes.
void add_in_parts(TensorTarget target, std::vector<TensorTarget>& parts) {
  Shape& shape = target.into.shape;
  const auto axis = std::ranges::find_if(shape, [](std::int64_t size) { return size > 1; });
  const std::int64_t multiple = dtype_bits(target.into.dtype) % 8 == 0 ? 1 : 4;
  const std::int64_t half = axis == shape.end() ? 0 : *axis / 2 / multiple * multiple;
  if (half == 0 || bytes_in(target) <= kBytesInPass / 4) return parts.push_back(std::move(target));
  const auto d = static_cast<std::size_t>(axis - shape.begin());
  target.start.resize(shape.size());
  TensorTarget rest = target;
  shape[d] = half;
  rest.start[d] += half;
  rest.into.shape[d] -= half;
  rest.into.data = static_cast<std::byte*>(target.into.data) + bytes_in(target);
  add_in_parts(std::move(target), parts);
  add_in_parts(std::move(rest), parts);
}

}  // namespace

std::uint64_t SharedRestore::bytes_to_keep(int ranks) {
  return ranks == 1 ? 64 * kMiB : 2 * kBytesInPass;
}

bool SharedRestore::end_pass(bool more) {
  in_passes_ = typed_round(link_, "restoring", more ? 1 : 0, [](const std::vector<int>& all) {
    return std::ranges::count(all, 1) > 0;
  });
  return in_passes_;
}

void SharedRestore::read(CheckpointReader& reader, const std::vector<TensorTarget>& targets,
                         GpuStream stream) {
  if (!in_passes_) return read_targets(reader, targets, stream);
  reader.check(targets);
  std::vector<TensorTarget> parts;
  for (const TensorTarget& target : targets) add_in_parts(target, parts);
  auto next = parts.begin();
  do {
    std::vector<TensorTarget> pass;
    for (std::uint64_t bytes = 0; next != parts.end() && bytes < kBytesInPass; ++next) {
      bytes += bytes_in(*next);
      pass.push_back(std::move(*next));
    }
    read_targets(reader, pass, stream);
  } while (end_pass(next != parts.end()));
}

void SharedRestore::verify(CheckpointReader& reader) const {
  if (!access_.position) return;
  for (const std::size_t index : reader.files_for(*access_.position, access_.count)) {
    const FileEntry file = reader.manifest().files[index];
    // Whoever asked for a block has checked it.
    for (std::size_t block = 0; block < file.blocks.size(); ++block) {
      if (access_.shared && file.block_size == SharedReads::kChunk &&
          access_.shared->has_fetched(file.path, block)) {
        reader.note_checked(index, block);
      }
    }
    reader.verify_file(index);
  }
}

void SharedRestore::withdraw() {
  while (in_passes_) end_pass(false);
  if (access_.shared) access_.shared->stop_keeping();
}

}  // namespace stepwell
