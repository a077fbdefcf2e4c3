#pragma once

#include "coordinator/roster.h"
#include "worker/layout/messages.h"

namespace stepwell {

// Over all ranks, with each rank's cuts and each distinct list of tensors counted once.
inline constexpr std::uint64_t kMaxBoxesInJob = std::uint64_t{1} << 23U;

// Rank 0's view of who holds what. It finds the holders of each box, checks that the boxes tile
// their tensors, and has the holders take turns to save.
class JobLayout {
 public:
  // Throws kInvalid past the limit.
  JobLayout(Roster roster, const std::vector<HoldingsSummary>& summaries);

  [[nodiscard]] std::vector<HoldingsWanted> wanted() const;

  // Both are by rank. Throws kMismatch if ranks describe a tensor differently, and kInvalid if its
  // boxes leave a gap or overlap.
  [[nodiscard]] std::vector<Assignment> assign(const std::vector<Holdings>& holdings);

  // After that, for format 2: the tensors, with tilings that say who saves what.
  [[nodiscard]] Manifest take_tiled() { return std::move(tiled_); }

 private:
  // Ranks with equal lists of tensors.
  struct Kind {
    std::vector<int> ranks;
  };
  struct KindCut {
    std::size_t kind = 0;
    std::size_t cut = 0;
    auto operator<=>(const KindCut&) const = default;
  };
  struct Tensor {
    const HeldTensor* first = nullptr;
    std::vector<KindCut> held_as;
    std::size_t family = 0;
  };
  struct HeldBox {
    std::vector<int> holders;
    int group = 0;
  };
  struct Family {
    const HeldTensor* first = nullptr;
    std::map<Region, HeldBox> boxes;
    std::int64_t tensors = 0;
    std::int64_t first_turn = 0;
  };
  using Tensors = std::map<std::string_view, Tensor>;

  [[nodiscard]] Tensors list_tensors(const std::vector<Holdings>& holdings) const;
  void check_aliases(const Tensors& tensors) const;
  void find_families(Tensors& tensors, const std::vector<Holdings>& holdings);
  [[nodiscard]] Family find_holders(const Tensor& tensor, const std::vector<Holdings>& holdings);
  void deal_turns();
  [[nodiscard]] bool needs_tables() const;
  void tile(const Tensors& tensors);
  void assign_kind(const Kind& kind, const Tensors& tensors, const std::vector<Holdings>& holdings,
                   std::vector<Assignment>& assignments) const;
  [[nodiscard]] int first_rank(const Tensor& tensor) const;

  Roster roster_;
  bool changed_ = false;
  bool subsets_ = false;
  bool binding_ = false;
  std::uint64_t per_rank_values_ = 0;
  Manifest tiled_;
  std::vector<Kind> kinds_;
  std::vector<Family> families_;
  std::map<std::vector<int>, int> groups_;
};

}  // namespace stepwell
