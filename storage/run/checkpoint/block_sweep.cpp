#include "storage/run/checkpoint/block_sweep.h"

#include <algorithm>

namespace stepwell {
namespace {

constexpr std::uint64_t kLargestWindow = 128 * kMiB;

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
