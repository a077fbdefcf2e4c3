#include "worker/saving/frozen.h"

#include <algorithm>
#include <array>

namespace stepwell {
namespace {

std::uint64_t mark_of(const Tracked& tensor, TensorReader& reader) {
  std::array<std::byte, 128> sample{};
  const std::size_t size = std::min(sample.size(), tensor.bytes.size());
  reader.read({tensor, tensor.bytes}, (tensor.bytes.size() - size) / 2, {sample.data(), size});
  return hash_bytes(sample).low;
}

// By name, over all of a tensor's boxes.
std::unordered_map<std::string, std::uint64_t> marks_of(const TrackedState& state,
                                                        TensorReader& reader) {
  std::unordered_map<std::string, std::uint64_t> marks;
  reader.open(state);
  for (const Tracked* tensor : state.all()) {
    if (tensor->bytes.empty() || tensor->own_ranges) continue;
    marks[tensor->spec.name] += mark_of(*tensor, reader);
  }
  reader.close();
  return marks;
}

}  // namespace

void FrozenTensors::note_start(const TrackedState& state, TensorReader& reader) {
  if (state.bytes() >= FileWriter::kLeastReused) marks_ = marks_of(state, reader);
}

bool FrozenTensors::note_first_save(const TrackedState& state, TensorReader& reader) {
  if (marks_.empty()) return false;
  const auto now = marks_of(state, reader);
  std::erase_if(marks_, [&](const auto& at_start) {
    const auto found = now.find(at_start.first);
    return found == now.end() || found->second != at_start.second;
  });
  std::uint64_t bytes = 0;
  for (const Tracked* tensor : state.all()) {
    if (contains(tensor->spec.name)) bytes += tensor->bytes.size();
  }
  if (bytes < FileWriter::kLeastReused) marks_.clear();
  return !marks_.empty();
}

bool FrozenTensors::compare(const ShardFile& file, const FileEntry& before, const FileEntry& now) {
  const std::size_t count = marks_.size();
  const auto is_frozen = [&](std::size_t i) { return contains(file.layout.items[i].spec.name); };
  // A block that several tensors share is held against them only if none is known to change.
  for (const bool shared : {false, true}) {
    for (std::size_t block = 0; block < now.blocks.size() && !marks_.empty(); ++block) {
      if (now.blocks[block] == before.blocks[block]) continue;
      const auto items = file.items_in(block * now.block_size, (block + 1) * now.block_size);
      if ((items.size() > 1) != shared || !std::ranges::all_of(items, is_frozen)) continue;
      for (const std::size_t i : items) marks_.erase(file.layout.items[i].spec.name);
    }
  }
  return marks_.size() < count;
}

}  // namespace stepwell
