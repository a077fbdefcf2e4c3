#pragma once

#include <stepwell/run.h>

#include "transport/communicator.h"

namespace stepwell {

// What Python's `Lanes` needs of a run beyond its public calls, as InPlaceSum describes it.
class LaneAccess {
 public:
  // While a lane is in hand.
  [[nodiscard]] static bool sends_early(Run& run);

  // After `reduce`.
  [[nodiscard]] static std::shared_ptr<void> memory(Run& run);

  // Not in an elastic job.
  static void spread(Run& run, std::span<const InPlaceSum::Piece> pieces);
};

}  // namespace stepwell
