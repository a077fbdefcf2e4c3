#pragma once

#include <memory>
#include <string>
#include <vector>

#include "storage/run/reading/run_view.h"

namespace stepwell {

// What RunReader does, on any store and clock.
class Reading {
 public:
  explicit Reading(std::shared_ptr<RunView> view) : view_(std::move(view)) {}

  [[nodiscard]] std::vector<CheckpointInfo> list(bool with_passed_over);
  [[nodiscard]] Checkpoint open(const std::string& which);
  [[nodiscard]] RunStatus status();
  [[nodiscard]] Verification verify(const std::string& which);
  Collection collect(const CollectOptions& options);

 private:
  void notice_replacement();
  void require_run();
  void verify_checkpoint(const CheckpointRecord& record, Verification& result);

  std::shared_ptr<RunView> view_;
};

}  // namespace stepwell
