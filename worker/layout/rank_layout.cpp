#include "worker/layout/rank_layout.h"

#include "base/error.h"

namespace stepwell {
namespace {

// The boxes of each tensor that is neither replicated nor per rank.
std::vector<std::vector<const Tracked*>> boxes_by_tensor(const std::vector<const Tracked*>& all) {
  std::vector<std::vector<const Tracked*>> tensors;
  for (const Tracked* box : all) {
    if (box->replicated() || box->spec.per_rank) continue;
    if (tensors.empty() || tensors.back().front()->spec.name != box->spec.name) {
      tensors.emplace_back();
    }
    tensors.back().push_back(box);
  }
  return tensors;
}

Cut cut_of(const std::vector<const Tracked*>& boxes) {
  Cut cut;
  for (const Tracked* box : boxes) {
    if (box->own_ranges) return {box->own_ranges->begin(), box->own_ranges->end()};
    cut.emplace_back(box->box());
  }
  return cut;
}

}  // namespace

void RankLayout::refresh() {
  if (std::exchange(changes_, state_.changes()) == state_.changes()) return;
  holdings_ = {};
  boxes_.clear();
  unshared_.clear();
  summary_ = {};
  const std::vector<const Tracked*> all = state_.all();
  for (const Tracked* tensor : all) {
    summary_.subset = summary_.subset || tensor->subset;
    if (tensor->replicated() || !tensor->saved_here) continue;
    if (tensor->spec.per_rank || element_count(tensor->spec.shape) == 0)
      unshared_.push_back(tensor);
  }

  wire::Writer common;
  std::map<std::tuple<DType, Shape, bool, Cut>, std::size_t> cuts;
  for (std::vector<const Tracked*>& boxes : boxes_by_tensor(all)) {
    const Tracked& first = *boxes.front();
    HeldTensor held{first.spec, first.subset, first.may_differ};
    if (!held.subset) common(held);
    std::erase_if(boxes, [](const Tracked* box) { return !box->saved_here || box->bytes.empty(); });
    Cut cut = cut_of(boxes);
    // Rank 0 lists the common names for all, so that one which nobody holds shows as a gap.
    if (cut.empty() && !held.subset && rank_ != 0) continue;
    const auto [number, is_new] =
        cuts.try_emplace({held.spec.dtype, held.spec.shape, held.may_differ, cut}, cuts.size());
    if (is_new) {
      summary_.boxes += cut.size();
      holdings_.cuts.push_back(std::move(cut));
    }
    held.cut = number->second;
    holdings_.tensors.push_back(std::move(held));
    boxes_.push_back(std::move(boxes));
  }
  summary_.tensors = holdings_.tensors.size();
  summary_.list_hash = hash_text(wire::encode(holdings_.tensors)).hex();
  hash_ = hash_text(wire::encode(summary_) + wire::encode(holdings_.cuts));
  common_hash_ = hash_text(common.take());
}

HoldingsSummary RankLayout::summary() const {
  HoldingsSummary summary = summary_;
  summary.per_rank_values = static_cast<std::uint64_t>(std::ranges::count_if(
      unshared_, [](const Tracked* tensor) { return tensor->spec.per_rank.has_value(); }));
  summary.changed = hash_ != agreed_hash_ || common_names_changed();
  summary.subset = summary.subset || assignment_.subsets;
  return summary;
}

Holdings RankLayout::holdings(HoldingsWanted wanted) const {
  return wanted == HoldingsWanted::kAll ? holdings_ : Holdings{holdings_.cuts};
}

void RankLayout::adopt(Assignment assignment, Manifest tiled) {
  tiled_ = assignment.tabled ? std::make_shared<Manifest>(std::move(tiled)) : nullptr;
  assignment_ = std::move(assignment);
  agreed_hash_ = hash_;
  agreed_common_hash_ = common_hash_;
}

Duties RankLayout::duties() const {
  STEPWELL_CHECK(changes_ == state_.changes() && fits_agreement());
  Duties duties{.saved = unshared_, .subsets = assignment_.subsets, .tiled = tiled_};
  std::map<int, std::vector<const Tracked*>> saved_for;  // by group
  std::vector<std::int64_t> seen(assignment_.families.size());
  for (std::size_t i = 0; i < boxes_.size(); ++i) {
    if (!assignment_.binding) {
      duties.saved.insert(duties.saved.end(), boxes_[i].begin(), boxes_[i].end());
      continue;
    }
    const auto other = assignment_.other_families.find(i);
    const std::size_t number =
        other != assignment_.other_families.end() ? other->second : holdings_.tensors[i].cut;
    const FamilyPlaces& family = assignment_.families.at(number);
    const std::int64_t turn = family.first_turn + seen[number]++;
    for (std::size_t region = 0; region < boxes_[i].size(); ++region) {
      const Tracked* box = boxes_[i][region];
      // Slices belong to one rank each.
      const auto [group, position, holders] =
          box->own_ranges ? HolderPlace{} : family.places.at(region);
      if (turn % holders == position) (group == 0 ? duties.saved : saved_for[group]).push_back(box);
      if (group == 0) continue;
      duties.compared[group].holders = holders;
      duties.compared[group].boxes.push_back(box);
    }
  }
  // Other holders read these at a resume, a block at a time, so they lie together behind the
  // header.
  for (const auto& [group, boxes] : saved_for) {
    duties.saved.insert(duties.saved.begin(), boxes.begin(), boxes.end());
  }
  return duties;
}

}  // namespace stepwell
