#include "worker/saving/shard_plan.h"

#include <algorithm>

#include "storage/run/checkpoint/grid.h"
#include "storage/run/checkpoint/names.h"

namespace stepwell {
namespace {

// Every rank that resumes reads the header of each shard that has replicated tensors. In format 2
// those are long, so a little replicated state goes to few ranks.
constexpr std::uint64_t kLeastTabledShare = 16 * kMiB;

int count_shares(const std::vector<const Tracked*>& tensors, const Duties& duties, int ranks,
                 int shards) {
  const int most = shards > 0 ? std::min(shards, ranks) : ranks;
  if (!duties.tiled) return most;
  std::uint64_t bytes = 0;
  for (const Tracked* tensor : tensors) bytes += tensor->replicated() ? tensor->bytes.size() : 0;
  return static_cast<int>(std::clamp<std::uint64_t>(bytes / kLeastTabledShare, 1, most));
}

}  // namespace

ShardPlan::ShardPlan(const std::vector<const Tracked*>& tensors, const Duties& duties, int ranks,
                     int shards)
    : saved_(duties.saved),
      shares_(spread(tensors, count_shares(tensors, duties, ranks, shards))),
      ranks_(ranks),
      goes_round_(shards > 0 && shards < ranks),
      tiled_(duties.tiled) {
  if (duties.subsets) on_every_rank_ = {Section::kModel, Section::kState};
  for (const Tracked* tensor : tensors) {
    if (!tensor->replicated()) on_every_rank_.insert(tensor->spec.section);
  }
}

std::vector<ShardPlan::Item> ShardPlan::items(std::size_t slot, Section section) const {
  std::vector<Item> items;
  const auto add = [&](const Share& share) {
    const Bytes bytes = bytes_of(share);
    const bool whole = bytes.size() == share.tensor->bytes.size();
    items.push_back({share.tensor, whole ? Region(share.tensor->box()) : share.range, bytes});
  };
  for (const Tracked* tensor : saved_) {
    if (tensor->spec.section != section) continue;
    if (tensor->own_ranges) {
      for (const FlatRange range : *tensor->own_ranges) add({tensor, range});
    } else {
      items.push_back({tensor, tensor->box(), tensor->bytes});
    }
  }
  if (slot >= shares_.size()) return items;
  const auto unreplicated = std::ssize(items);
  for (const Share& share : shares_[slot]) {
    if (share.tensor->spec.section == section) add(share);
  }
  // Every rank reads these at a resume, and in format 2 the header before them.
  if (tabled()) std::ranges::rotate(items, items.begin() + unreplicated);
  return items;
}

int ShardPlan::files_before(std::size_t slot, Section section) const {
  const auto in_section = [&](const Tracked* tensor) { return tensor->spec.section == section; };
  if (on_every_rank_.contains(section)) return static_cast<int>(slot);
  return static_cast<int>(std::ranges::count_if(
      std::span(shares_).first(std::min(slot, shares_.size())),
      [&](const auto& shares) { return std::ranges::any_of(shares, in_section, &Share::tensor); }));
}

Manifest ShardPlan::tiled(int first_rank) const {
  std::map<std::string_view, std::pair<const TensorSpec*, std::vector<SavedRegion>>> replicated;
  for (std::size_t slot = 0; slot < shares_.size(); ++slot) {
    for (const Share& share : shares_[slot]) {
      auto& [spec, pieces] = replicated[share.tensor->spec.name];
      spec = &share.tensor->spec;
      if (share.range.count == 0) continue;
      pieces.push_back({share.range, (first_rank + static_cast<int>(slot)) % ranks_});
    }
  }
  Manifest all = *tiled_;
  all.ranks = ranks_;
  std::map<Tiling, std::size_t> numbers;
  for (const auto& [name, tensor] : replicated) {
    const auto [tiling, is_new] =
        numbers.try_emplace(make_tiling(tensor.second), all.tilings.size());
    if (is_new) all.tilings.push_back(tiling->first);
    all.tensors.push_back({*tensor.first, {}, tiling->second});
  }
  return all;
}

std::vector<ShardFile> ShardPlan::files(std::size_t slot, const FrozenTensors& frozen) const {
  std::vector<ShardFile> files;
  for (const Section section : {Section::kModel, Section::kState}) {
    const int number = files_before(slot + 1, section);
    if (number == files_before(slot, section)) continue;
    std::vector<Item> all = items(slot, section);
    std::uint64_t frozen_bytes = 0;
    std::uint64_t other_bytes = 0;
    for (const Item& item : all) {
      (frozen.contains(item.tensor->spec.name) ? frozen_bytes : other_bytes) += item.bytes.size();
    }
    // One file that is all frozen is reused as it is.
    const bool apart = frozen_bytes >= FileWriter::kLeastReused &&
                       (other_bytes > 0 || frozen_bytes > 4 * kFrozenFileBytes);

    std::vector<ShardFileBuilder> parts(apart ? 2 : 1);
    for (Item& item : all) {
      const bool set_apart = apart && frozen.contains(item.tensor->spec.name);
      if (set_apart && parts.back().bytes() >= kFrozenFileBytes) parts.emplace_back();
      (set_apart ? parts.back() : parts.front())
          .add(*item.tensor, std::move(item.region), item.bytes);
    }
    const int count = files_before(static_cast<std::size_t>(ranks_), section);
    for (std::size_t part = 0; part < parts.size(); ++part) {
      ShardFile& file = files.emplace_back(std::move(parts[part]).finish(section, number, count));
      if (!apart) continue;
      file.layout.path_in_folder =
          part == 0 ? shard_name(section, number, count)
                    : frozen_name(section, number, count, static_cast<int>(part));
    }
  }
  return files;
}

}  // namespace stepwell
