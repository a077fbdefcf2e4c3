#include "worker/layout/layout.h"

#include "worker/startup/typed_round.h"

namespace stepwell {

Layout::Layout(RankLink& link, const TrackedState& state, Roster roster)
    : link_(link), state_(state), roster_(std::move(roster)), own_(state, link.rank()) {
  agree();
}

void Layout::agree() {
  constexpr std::string_view kWhat = "agreeing on the layout";
  own_.refresh();
  std::optional<JobLayout> job;
  const HoldingsWanted wanted = scatter_round(
      link_, kWhat, own_.summary(),
      [&](const std::vector<HoldingsSummary>& all) { return job.emplace(roster_, all).wanted(); });
  if (wanted == HoldingsWanted::kNothing) return;
  Assignment assignment =
      scatter_round(link_, kWhat, own_.holdings(wanted),
                    [&](const std::vector<Holdings>& all) { return job->assign(all); });
  own_.adopt(std::move(assignment), job ? job->take_tiled() : Manifest{});
  ++agreements_;
}

bool Layout::agree_for_save(bool last_save_failed) {
  own_.refresh();
  if (own_.declares_subset() && !has_subsets()) {
    throw Error(ErrorCode::kInvalid,
                "a tensor was tracked as part of a subset, but at start() no rank had one; track "
                "at least one such tensor before start()");
  }
  if (has_subsets() || own_.common_names_changed() || boxes_move_) {
    agree();
  } else if (last_save_failed && own_.is_bound()) {
    const std::uint64_t before = agreements_;
    agree();
    boxes_move_ = agreements_ != before;
  }
  return own_.fits_agreement();
}

}  // namespace stepwell
