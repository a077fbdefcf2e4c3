#pragma once

#include <atomic>
#include <memory>

#include "storage/stores/store.h"
#include "tools/sweep/trial_process.h"

namespace stepwell::sweep {

// What the slots of one process share.
struct SweepSite {
  Env env;
  std::shared_ptr<Store> root;
  std::atomic<StopLevel> stop = StopLevel::kNone;
  std::atomic<bool> probed = false;
};

// Carries out one order, from the first look at the trial's folder to the record of its end.
[[nodiscard]] TrialReport attempt_trial(const TrialOrder& order, SweepSite& site,
                                        const SlotPlace& slot);

}  // namespace stepwell::sweep
