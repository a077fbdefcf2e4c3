#include "storage/run/retention/pin.h"

#include <algorithm>

#include "base/error.h"
#include "base/hash.h"
#include "storage/run/checkpoint/manifest.h"
#include "storage/run/log/log_files.h"
#include "storage/run/ownership/heartbeat.h"

namespace stepwell {
namespace {

entry::Pin ready_to_log(entry::Pin pin, const Store& store, const Env& env) {
  constexpr std::size_t kTokenDigits = 16;
  pin.pin = env.random_hex(kTokenDigits);
  pin.timeout = std::max(pin.timeout, 3 * beat_interval(store, pin.timeout));
  return pin;
}

}  // namespace

std::string pin_key(const std::string& token) { return "live/pin-" + token + ".json"; }

entry::Pin take_pin(Store& store, RunLog& log, const Env& env, const CheckpointId& id,
                    const std::string& reader, Duration timeout) {
  entry::Pin pin = ready_to_log({"", id, reader, timeout}, store, env);
  log.append(pin);
  return pin;
}

std::optional<entry::Pin> take_pin_to_score(Store& store, RunLog& log, const Env& env,
                                            entry::Pin wanted) {
  const entry::Pin pin = ready_to_log(std::move(wanted), store, env);
  const bool taken = log.append([&](const RunState& state) -> std::optional<entry::Change> {
    if (!state.is_free_for(pin.evaluator, pin.id)) return std::nullopt;
    return pin;
  });
  return taken ? std::optional(pin) : std::nullopt;
}

void beat_pin(Store& store, const std::string& token, std::uint64_t counter) {
  store.put(pin_key(token), fmt::format("{{\"counter\":{}}}\n", counter));
}

std::optional<std::uint64_t> read_pin_counter(Store& store, const std::string& token) {
  try {
    const std::optional<std::string> text = store.read(pin_key(token), 64 * kKiB);
    return text ? std::optional(hash_text(*text).low) : std::nullopt;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDamaged) throw;
    return std::nullopt;
  }
}

void release_pin(Store& store, RunLog& log, const std::string& token, bool lapsed) {
  log.append([&](const RunState& state) -> std::optional<entry::Change> {
    if (!state.pins.contains(token)) return std::nullopt;
    return entry::Unpin{token, lapsed};
  });
  store.remove({pin_key(token)});
}

Error explain_failed_read(Store& store, RunLog& log, const Env& env, const CheckpointId& id,
                          const Error& failure) {
  const ErrorCode code = failure.code();
  if (code != ErrorCode::kDamaged && code != ErrorCode::kNotFound && code != ErrorCode::kStorage) {
    return failure;
  }
  const auto retired = [&] { return log.look_past_end().find(id) == nullptr; };
  // NFS may still hide the `retire` entry. Deletion begins with the manifest, so one that is still
  // there spares the wait.
  const auto may_be_hidden = [&] {
    return code != ErrorCode::kStorage && store.absence_lag() > Duration::zero() &&
           !store.size(fmt::format("{}/{}", id.folder(), kManifestName));
  };
  if (!retired() && !(may_be_hidden() && outwait_absence(store, env, retired))) {
    log.confirm_head();
    return failure;
  }
  return make_error(ErrorCode::kRetired,
                    "checkpoint {} was retired while it was being read, as no pin held it; take a "
                    "newer one, or set keep.grace for readers that cannot pin",
                    id.str());
}

}  // namespace stepwell
