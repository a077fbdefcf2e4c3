#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "storage/run/log/run_log.h"

// A reader's side of the pin protocol. It starts no thread: the caller keeps the counter moving.
namespace stepwell {

[[nodiscard]] std::string pin_key(const std::string& token);

// Logs a pin that lapses once its counter has stood still for `timeout`, or for three beats if that
// is longer. Throws kRetired if the checkpoint is gone.
[[nodiscard]] entry::Pin take_pin(Store& store, RunLog& log, const Env& env, const CheckpointId& id,
                                  const std::string& reader, Duration timeout);

// The same for one of several evaluators with one name. Nothing if another has the checkpoint, or
// has scored it.
[[nodiscard]] std::optional<entry::Pin> take_pin_to_score(Store& store, RunLog& log, const Env& env,
                                                          entry::Pin wanted);

// To be called with a new `counter` once every `beat_interval(store, pin.timeout)`.
void beat_pin(Store& store, const std::string& token, std::uint64_t counter);

// Nothing if the counter is absent. Any change of its bytes counts as a move.
[[nodiscard]] std::optional<std::uint64_t> read_pin_counter(Store& store, const std::string& token);

// Also fine for a pin that has lapsed.
void release_pin(Store& store, RunLog& log, const std::string& token, bool lapsed = false);

// What a failed read of a checkpoint means: kRetired if the log now says so, otherwise `failure`.
// A pin proves nothing here, since it may have lapsed.
[[nodiscard]] Error explain_failed_read(Store& store, RunLog& log, const Env& env,
                                        const CheckpointId& id, const Error& failure);

}  // namespace stepwell
