#include "worker/layout/job_layout.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/text.h"
#include "coordinator/handshake.h"
#include "storage/run/checkpoint/grid.h"

namespace stepwell {
namespace {

// Their entries would bring a manifest near its limit.
constexpr std::uint64_t kMaxListedPerRankValues = std::uint64_t{1} << 22U;

template <typename T>
const T& of_rank(const std::vector<T>& values, int rank) {
  return values[static_cast<std::size_t>(rank)];
}

std::string describe_held(const HeldTensor& tensor) {
  return fmt::format("{}{}{}", describe_spec(tensor.spec), tensor.subset ? ", in a subset" : "",
                     tensor.may_differ ? ", whose holders may differ" : "");
}

}  // namespace

JobLayout::JobLayout(Roster roster, const std::vector<HoldingsSummary>& summaries)
    : roster_(std::move(roster)) {
  std::vector<std::string> lists;
  lists.reserve(summaries.size());
  std::uint64_t boxes = 0;
  for (const HoldingsSummary& summary : summaries) {
    changed_ = changed_ || summary.changed;
    subsets_ = subsets_ || summary.subset;
    lists.push_back(summary.list_hash);
    boxes += summary.boxes;
    per_rank_values_ += summary.per_rank_values;
  }
  for (std::vector<int>& ranks : group_ranks(lists)) {
    boxes += of_rank(summaries, ranks.front()).tensors;
    kinds_.push_back({std::move(ranks)});
  }
  if (boxes > kMaxBoxesInJob) {
    throw invalid(
        "the ranks hold {} distinct boxes between them, and the limit is {}; tensors "
        "of one type and shape count once if they are cut alike, so cut more of them "
        "alike, or into fewer boxes",
        boxes, kMaxBoxesInJob);
  }
}

std::vector<HoldingsWanted> JobLayout::wanted() const {
  std::vector wanted(roster_.hosts.size(),
                     changed_ ? HoldingsWanted::kCuts : HoldingsWanted::kNothing);
  for (const Kind& kind : kinds_) {
    if (changed_) wanted[static_cast<std::size_t>(kind.ranks.front())] = HoldingsWanted::kAll;
  }
  return wanted;
}

std::vector<Assignment> JobLayout::assign(const std::vector<Holdings>& holdings) {
  Tensors tensors = list_tensors(holdings);
  check_aliases(tensors);
  find_families(tensors, holdings);
  deal_turns();
  const bool tabled = needs_tables();
  if (tabled) tile(tensors);
  std::vector<Assignment> assignments(holdings.size(),
                                      {subsets_, subsets_ || binding_ || tabled, tabled});
  for (const Kind& kind : kinds_) assign_kind(kind, tensors, holdings, assignments);
  return assignments;
}

int JobLayout::first_rank(const Tensor& tensor) const {
  return kinds_[tensor.held_as.front().kind].ranks.front();
}

JobLayout::Tensors JobLayout::list_tensors(const std::vector<Holdings>& holdings) const {
  Tensors tensors;
  for (std::size_t kind = 0; kind < kinds_.size(); ++kind) {
    const int rank = kinds_[kind].ranks.front();
    for (const HeldTensor& held : of_rank(holdings, rank).tensors) {
      Tensor& tensor = tensors.try_emplace(held.spec.name, Tensor{&held}).first->second;
      tensor.held_as.push_back({kind, held.cut});
      const HeldTensor& first = *tensor.first;
      if (held.spec == first.spec && held.subset == first.subset &&
          held.may_differ == first.may_differ) {
        continue;
      }
      throw make_error(
          ErrorCode::kMismatch,
          "{} has {} as {}, but {} as {}. A name stands for one tensor in the whole "
          "job: track it alike wherever it is held, and give other tensors other names",
          roster_.name(first_rank(tensor)), describe_tensor(held.spec), describe_held(first),
          roster_.name(rank), describe_held(held));
    }
  }
  return tensors;
}

void JobLayout::check_aliases(const Tensors& tensors) const {
  std::map<std::string_view, const Tensor*> aliases;
  for (const auto& [name, tensor] : tensors) {
    for (const std::string& alias : tensor.first->spec.aliases) {
      const auto named = tensors.find(alias);
      const Tensor* other =
          named != tensors.end() ? &named->second : aliases.emplace(alias, &tensor).first->second;
      if (other == &tensor) continue;
      throw make_error(ErrorCode::kMismatch,
                       "{} has '{}' as an alias of {}, but on {} it names {}. Track a tied tensor "
                       "under the same name, with the same aliases, on every rank that holds it",
                       roster_.name(first_rank(tensor)), printable(alias),
                       describe_tensor(tensor.first->spec), roster_.name(first_rank(*other)),
                       describe_tensor(other->first->spec));
    }
  }
}

void JobLayout::find_families(Tensors& tensors, const std::vector<Holdings>& holdings) {
  std::map<std::vector<KindCut>, std::size_t> numbers;
  for (auto& [name, tensor] : tensors) {
    const auto [found, is_new] = numbers.try_emplace(tensor.held_as, families_.size());
    if (is_new) families_.push_back(find_holders(tensor, holdings));
    tensor.family = found->second;
    ++families_[tensor.family].tensors;
  }
}

JobLayout::Family JobLayout::find_holders(const Tensor& tensor,
                                          const std::vector<Holdings>& holdings) {
  Family family{tensor.first};
  for (const auto& [kind, cut] : tensor.held_as) {
    for (const int rank : kinds_[kind].ranks) {
      for (const Region& region : of_rank(holdings, rank).cuts.at(cut)) {
        family.boxes[region].holders.push_back(rank);
      }
    }
  }
  std::vector<Region> regions;
  regions.reserve(family.boxes.size());
  for (auto& [region, box] : family.boxes) {
    regions.push_back(region);
    if (box.holders.size() == 1) continue;
    binding_ = true;
    std::ranges::sort(box.holders);
    if (tensor.first->may_differ) continue;
    box.group =
        groups_.try_emplace(box.holders, static_cast<int>(groups_.size()) + 1).first->second;
  }
  check_tiling(tensor.first->spec, regions);
  return family;
}

// Dealing the largest boxes first, in one round after another, keeps the holders' loads within one
// box of each other.
void JobLayout::deal_turns() {
  std::vector<Family*> shared;
  for (Family& family : families_) {
    if (!family.boxes.empty()) shared.push_back(&family);
  }
  std::ranges::stable_sort(shared, std::greater(), [](const Family* family) {
    return region_bytes(family->first->spec, family->boxes.begin()->first);
  });
  std::map<int, std::int64_t> turns;  // by group
  for (Family* family : shared) {
    std::int64_t& turn = turns[family->boxes.begin()->second.group];
    family->first_turn = std::exchange(turn, turn + family->tensors);
  }
}

bool JobLayout::needs_tables() const {
  std::uint64_t pieces = 0;
  for (const Family& family : families_) {
    if (family.boxes.size() > 1)
      pieces += family.boxes.size() * static_cast<std::uint64_t>(family.tensors);
  }
  return pieces > kMaxListedPieces || per_rank_values_ > kMaxListedPerRankValues;
}

void JobLayout::tile(const Tensors& tensors) {
  std::vector<std::int64_t> seen(families_.size());
  // After how many tensors a family's turns repeat.
  std::vector<std::int64_t> periods(families_.size(), 1);
  for (std::size_t i = 0; i < families_.size(); ++i) {
    for (const auto& [region, box] : families_[i].boxes) {
      if (box.group == 0 || periods[i] >= families_[i].tensors) continue;
      periods[i] = std::lcm(periods[i], std::ssize(box.holders));
    }
  }
  std::map<std::pair<std::size_t, std::int64_t>, std::size_t> tilings;  // by family and turn
  for (const auto& [name, tensor] : tensors) {
    const Family& family = families_[tensor.family];
    const std::int64_t turn = family.first_turn + (seen[tensor.family]++ % periods[tensor.family]);
    const auto [tiling, is_new] = tilings.try_emplace({tensor.family, turn}, tilings.size());
    tiled_.tensors.push_back({tensor.first->spec, {}, tiling->second});
    if (!is_new) continue;
    std::vector<SavedRegion> pieces;
    pieces.reserve(family.boxes.size());
    for (const auto& [region, box] : family.boxes) {
      const std::int64_t position = box.group == 0 ? 0 : turn % std::ssize(box.holders);
      pieces.push_back({region, box.holders[static_cast<std::size_t>(position)]});
    }
    tiled_.tilings.push_back(make_tiling(pieces));
  }
}

void JobLayout::assign_kind(const Kind& kind, const Tensors& tensors,
                            const std::vector<Holdings>& holdings,
                            std::vector<Assignment>& assignments) const {
  const Holdings& listed = of_rank(holdings, kind.ranks.front());
  // As the kind's ranks number them: each family's cut, and its number in the job.
  std::vector<std::pair<std::size_t, std::size_t>> families(listed.cuts.size());
  std::map<std::size_t, std::size_t> numbers;
  std::map<std::size_t, std::size_t> other_families;
  std::size_t cuts_seen = 0;
  for (std::size_t i = 0; i < listed.tensors.size(); ++i) {
    const HeldTensor& held = listed.tensors[i];
    const std::size_t family = tensors.at(held.spec.name).family;
    const bool first_of_cut = held.cut == cuts_seen;
    if (first_of_cut) families.at(cuts_seen++) = {held.cut, family};
    const auto [number, is_new] =
        numbers.try_emplace(family, first_of_cut ? held.cut : families.size());
    if (is_new && !first_of_cut) families.emplace_back(held.cut, family);
    if (number->second != held.cut) other_families[i] = number->second;
  }
  for (const int rank : kind.ranks) {
    Assignment& assignment = assignments[static_cast<std::size_t>(rank)];
    assignment.other_families = other_families;
    for (const auto& [cut, number] : families) {
      const Family& family = families_[number];
      FamilyPlaces& own = assignment.families.emplace_back(FamilyPlaces{family.first_turn});
      for (const Region& region : of_rank(holdings, rank).cuts[cut]) {
        const auto& [holders, group] = family.boxes.at(region);
        own.places.push_back(
            {group, static_cast<int>(std::ranges::lower_bound(holders, rank) - holders.begin()),
             group == 0 ? 1 : static_cast<int>(holders.size())});
      }
    }
  }
}

}  // namespace stepwell
