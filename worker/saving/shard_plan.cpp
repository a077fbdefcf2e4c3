#include "worker/saving/shard_plan.h"

#include <algorithm>

#include "storage/run/checkpoint/names.h"

namespace stepwell {

ShardPlan::ShardPlan(const std::vector<const Tracked*>& tensors, const Duties& duties, int ranks,
                     int shards)
    : saved_(duties.saved),
      shares_(spread(tensors, shards > 0 ? std::min(shards, ranks) : ranks)),
      ranks_(ranks) {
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
  for (const Share& share : shares_[slot]) {
    if (share.tensor->spec.section == section) add(share);
  }
  return items;
}

int ShardPlan::files_before(std::size_t slot, Section section) const {
  const auto in_section = [&](const Tracked* tensor) { return tensor->spec.section == section; };
  if (on_every_rank_.contains(section)) return static_cast<int>(slot);
  return static_cast<int>(std::ranges::count_if(
      std::span(shares_).first(std::min(slot, shares_.size())),
      [&](const auto& shares) { return std::ranges::any_of(shares, in_section, &Share::tensor); }));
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
