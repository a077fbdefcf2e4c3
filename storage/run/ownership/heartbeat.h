#pragma once

#include <stepwell/reader.h>

#include <cstdint>
#include <optional>
#include <string>

#include "storage/stores/store.h"

namespace stepwell {

inline constexpr std::size_t kMaxRanksInHeartbeat = 1024;

// What a run's owner keeps rewriting in live/, once every Claim::beat_interval.
struct Heartbeat {
  std::uint64_t counter = 0;  // the only field that decisions rest on
  std::int64_t unix_ms = 0;
  bool training = false;  // false during start-up
  std::int64_t step = 0;
  std::int64_t steps = 0;  // 0 if unknown
  std::optional<std::int64_t> next_save_step;
  std::optional<Duration> next_save_in;
  std::optional<std::int64_t> saving_step;  // of the save in flight
  std::string save_waiting_for;             // "rank 2 (node07)"
  Duration save_age{0};
  int save_failures = 0;  // in a row
  std::string save_error;
  Metrics metrics;
  std::optional<Duration> step_time;  // the mean since this job's first step
  std::vector<RunStatus::Rank> ranks;
  std::optional<RunStatus::Stall> stall;
  // How many requests for stacks it has answered; nothing from a release that takes none.
  std::optional<std::int64_t> inspections;
  std::optional<RunStatus::Inspection> inspection;  // the last answer, for a while
};

[[nodiscard]] std::string heartbeat_key(const std::string& owner);

// Whoever gives this object new content asks the owner for its ranks' stacks.
[[nodiscard]] std::string stack_request_key(const std::string& owner);

// By their own work, by how little they wait, or else by their steps.
void sort_slowest_first(std::vector<RunStatus::Rank>& ranks);

// How often to move a counter that others give up on after `timeout`.
[[nodiscard]] Duration beat_interval(const Store& store, Duration timeout);

void write_heartbeat(Store& store, const std::string& owner, const Heartbeat& heartbeat);

// Nothing if it is absent or torn.
[[nodiscard]] std::optional<Heartbeat> read_heartbeat(Store& store, const std::string& owner);

// Whether this host sees the same storage as the owner, outwaiting the store's `absence_lag`.
[[nodiscard]] bool sees_heartbeat(Store& store, const Env& env, const std::string& owner);

}  // namespace stepwell
