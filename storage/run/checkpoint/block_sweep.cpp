#include "storage/run/checkpoint/block_sweep.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/page_buffer.h"

namespace stepwell {
namespace {

constexpr std::uint64_t kLargestWindow = 128 * kMiB;
constexpr std::size_t kLeastFaultedAhead = 32 * kPageSize;
constexpr std::size_t kMostFaultedAtOnce = 2 * kMiB;  // other threads cannot map memory meanwhile

// A new tensor, such as an optimizer's, has no pages yet. To ask for them in one call takes half as
// long as a fault for each. Whatever fails here is left to those faults.
void fault_in_if_new(MutableBytes memory) {
  if (memory.size() < kLeastFaultedAhead) return;
  memory = memory.subspan(-reinterpret_cast<std::uintptr_t>(memory.data()) % kPageSize);
  unsigned char present = 0;
  if (mincore(memory.data(), 1, &present) != 0 || (present & 1U) != 0) return;
  for (std::size_t at = 0; at < memory.size(); at += kMostFaultedAtOnce) {
    if (!fault_in(memory.subspan(at, std::min(kMostFaultedAtOnce, memory.size() - at)))) return;
  }
}

}  // namespace

std::vector<bool> blocks_wanted(const FileEntry& file, const std::vector<PieceCopy>& copies) {
  std::vector<bool> wanted(file.blocks.size());
  for (const PieceCopy& copy : copies) {
    for (std::uint64_t at = copy.next_wanted(0); at < copy.end();
         at = copy.next_wanted(round_up(at + 1, file.block_size))) {
      wanted[at / file.block_size] = true;
    }
  }
  return wanted;
}

void sweep(const VerifiedFile& source, std::uint64_t block_size, const std::vector<bool>& wanted,
           std::vector<PieceCopy> copies, WindowBuffer& scratch) {
  std::sort(copies.begin(), copies.end(),
            [](const PieceCopy& a, const PieceCopy& b) { return a.begin() < b.begin(); });
  const std::uint64_t window_blocks =
      divide_up(std::clamp(source.preferred_read_size(), kMiB, kLargestWindow), block_size);
  auto waiting = copies.begin();
  std::vector<const PieceCopy*> active;
  for (std::size_t next = 0; next < wanted.size();) {
    const std::size_t first = next++;
    if (!wanted[first]) continue;
    while (next < wanted.size() && wanted[next] && next - first < window_blocks) ++next;
    const std::uint64_t offset = first * block_size;
    const std::uint64_t size = std::min(next * block_size, source.size()) - offset;

    std::erase_if(active, [&](const PieceCopy* copy) { return copy->end() <= offset; });
    while (waiting != copies.end() && waiting->begin() < offset + size) {
      // Longer windows are read by several threads, which fault as they go.
      if (window_blocks == 1) fault_in_if_new(waiting->memory());
      active.push_back(&*waiting++);
    }
    std::byte* direct = nullptr;
    for (const PieceCopy* copy : active) {
      if (direct == nullptr) direct = copy->place_of(offset, size);
    }
    const MutableBytes window = direct != nullptr ? MutableBytes(direct, size) : scratch.get(size);
    source.read_at(offset, window);
    for (const PieceCopy* copy : active) copy->copy_from(offset, window);
  }
}

}  // namespace stepwell
