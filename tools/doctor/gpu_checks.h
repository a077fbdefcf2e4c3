#pragma once

#include <optional>

#include "base/interruption.h"
#include "device/gpu.h"
#include "tools/doctor/findings.h"
#include "tools/doctor/rank_checks.h"

namespace stepwell {

// Tries this rank's GPU in the ways that a job uses it.
class GpuChecks {
 public:
  GpuChecks(const Interruption& interruption, Findings& findings)
      : interruption_(interruption), findings_(findings) {}

  // The driver, a save and a restore of `size` bytes, the kernels and NCCL. It waits for no rank.
  void check_alone(const Group& group, std::uint64_t size);

  // A collective, after `check_alone`.
  void check_together(const Group& group, RankChecks& ranks);

  [[nodiscard]] bool has_gpu() const { return gpu_.has_value(); }

 private:
  void check_driver(const Group& group);
  void check_copy(std::uint64_t size);
  [[nodiscard]] bool check_nccl();

  // For what only some jobs need, so that a refusal is a warning.
  bool check_extra(const std::string& name, const std::function<std::string()>& test);

  [[nodiscard]] Poll deadline_for(std::string what) const;

  const Interruption& interruption_;
  Findings& findings_;
  std::optional<Gpu> gpu_;
  bool can_sum_ = false;
};

}  // namespace stepwell
