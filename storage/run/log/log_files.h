#pragma once

#include <stepwell/error.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "storage/stores/store.h"

namespace stepwell {

inline constexpr std::string_view kReserveKey = "live/reserve";

// "log/000000000042.json".
[[nodiscard]] std::string entry_key(std::int64_t sequence);

// The entries among the first `limit` names (0 for all) that follow the entry `after`.
[[nodiscard]] std::vector<std::int64_t> list_entries(Store& store, std::int64_t after,
                                                     std::size_t limit);

// Whether the folder `run` in the store, or with "" the store itself, holds any entry.
[[nodiscard]] bool has_entries(Store& store, const std::string& run = "");

// `problem`, with what to do about a damaged log.
[[nodiscard]] Error damaged_log(const Store& store, std::string_view problem);

// Asks `found` until it says yes or the store's `absence_lag` has passed, and at least once.
[[nodiscard]] bool outwait_absence(const Store& store, const Env& env,
                                   const std::function<bool()>& found);

// Sets disk space aside for the log, unless it is there, the store is remote or the disk is full.
void keep_reserve(Store& store);

void release_reserve(Store& store);

}  // namespace stepwell
