#pragma once

#include "coordinator/audit.h"
#include "device/resources.h"
#include "worker/control/rank_link.h"

namespace stepwell {

// A rank's part in audits: it hashes a lane's gradient, and hands lanes out again into a buffer
// that the sum never sees.
class Auditor {
 public:
  // A collective. `stream` is read at each use.
  Auditor(RankLink& link, const GpuStream& stream);

  void begin_step(const LaneSplit& split);

  // The lane that the program now has in hand, and then that it is done with it.
  void handed_out(const Lane& lane);
  void take_back();

  // While true, the sum must leave the buffer of the lane in hand alone.
  [[nodiscard]] bool reads_lane() const { return in_hand_ != nullptr; }

  // After this rank's own lanes. A collective once it returns nothing, which it does only if the
  // step may be summed.
  [[nodiscard]] std::optional<Lane> next_lane();

 private:
  enum class Stage { kOwnLanes, kChecking, kRepeating };

  [[nodiscard]] Lane spare_lane();
  [[nodiscard]] bool results_agree();
  void judge();

  RankLink& link_;
  const GradientOptions& options_;
  const GpuStream& stream_;
  std::size_t bytes_;
  std::vector<Workplace> workplaces_;
  Roster roster_;  // on rank 0
  bool stopped_ = false;
  PageBuffer spare_;
  GpuBuffer spare_on_gpu_;

  std::optional<Audit> audit_;  // of the step under way
  std::int64_t step_ = 0;
  Stage stage_ = Stage::kOwnLanes;
  const void* in_hand_ = nullptr;
  std::vector<std::string> hashes_;
};

}  // namespace stepwell
