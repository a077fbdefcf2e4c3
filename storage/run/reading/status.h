#pragma once

#include <optional>
#include <string>

#include "storage/run/ownership/counter_watch.h"
#include "storage/run/ownership/heartbeat.h"
#include "storage/run/reading/run_view.h"

namespace stepwell {

// Finds out what a run is doing, by watching its owner's heartbeat over time.
class StatusWatch {
 public:
  // Reads the heartbeat, if the run as last read has an owner at work: at most one request.
  void look(RunView& view);

  // Nothing while it is too early to tell a live owner from a silent one. Makes no request.
  [[nodiscard]] std::optional<RunStatus::State> state(RunView& view) const;

  // The state in full and in words. For a location with no run, this looks around it.
  [[nodiscard]] RunStatus explain(RunView& view) const;

 private:
  [[nodiscard]] std::optional<RunStatus::State> classify(const RunLog& log) const;
  [[nodiscard]] std::string words(RunStatus::State state, const RunLog& log) const;

  std::string owner_;
  CounterWatch counter_;
  Duration change_lag_{0};
  std::optional<Heartbeat> heartbeat_;
  bool seen_ended_ = false;
  bool process_ended_ = false;
};

[[nodiscard]] bool has_live_owner(RunStatus::State state);

// Watches for as long as it takes to tell: a few beats at most.
[[nodiscard]] RunStatus run_status(RunView& view);

}  // namespace stepwell
