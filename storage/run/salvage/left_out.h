#pragma once

#include <string>

namespace stepwell {

// A checkpoint, or a folder like one, that a copy or a salvage does not take.
struct LeftOut {
  enum class Cause {
    kDamaged,
    kRetired,      // retention removed it from the source
    kUnpublished,  // a folder that never became a checkpoint of this run
    kOutOfOrder,   // an earlier copy went past it, and a run's order is fixed
  };

  std::string id;
  Cause cause = Cause::kDamaged;
  std::string message;
};

}  // namespace stepwell
