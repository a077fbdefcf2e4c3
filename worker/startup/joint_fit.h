#pragma once

#include "worker/control/rank_link.h"

namespace stepwell {

struct Fit;

// Where ranks hold different names, only all of them together can tell whether a checkpoint fits.
// All ranks make one of these for it, and call `join` or `withdraw`.
class JointFit {
 public:
  explicit JointFit(RankLink& link) : link_(link) {}

  // Replaces the fit's differences with those of all ranks, and adds each of the `stored` names
  // that no rank has accounted for. If a rank has withdrawn, there are none.
  void join(Fit& fit, const std::vector<std::string_view>& stored);

  // For a rank that has found damage. Does nothing after `join`.
  void withdraw();

 private:
  RankLink& link_;
  bool joined_ = false;
};

}  // namespace stepwell
