#include <exception>

#include "base/error.h"
#include "storage/stores/store.h"

namespace stepwell {
namespace {

constexpr Duration kPollInterval = std::chrono::milliseconds(250);

std::string read_back(Store& store, const Env& env, const std::string& key) {
  const Instant deadline = env.clock->now() + store.absence_lag();
  while (true) {
    const bool last = env.clock->now() >= deadline;
    if (auto content = store.read(key, kKiB)) return *content;
    if (last) {
      throw make_error(ErrorCode::kUnsupported,
                       "{} is not safe for a run: {} was absent right after it was created; use a "
                       "store that shows what has been written",
                       store.url(""), key);
    }
    env.clock->sleep(kPollInterval);
  }
}

void create_twice(Store& store, const Env& env, const std::string& key) {
  const std::string first = "first " + env.random_hex(16);
  // The key is this call's alone, so "exists" can only mean that a retry met its own first try.
  (void)store.create(key, first);
  const bool refused = store.create(key, "second") == Store::Created::kAlreadyExists;
  if (refused && read_back(store, env, key) == first) return;
  throw make_error(ErrorCode::kUnsupported,
                   "{} is not safe for a run: it ignores the precondition of create-if-absent (a "
                   "second create of one name {}), so two jobs could overwrite each other's "
                   "checkpoints; upgrade the server or use another store",
                   store.url(""), refused ? "changed its content" : "succeeded");
}

}  // namespace

void probe_store(Store& store, const Env& env) {
  const std::string key = "live/probe-" + env.random_hex(32);
  std::exception_ptr failure;
  try {
    create_twice(store, env, key);
  } catch (const Error&) {
    failure = std::current_exception();
  }
  try {
    store.remove({key});
  } catch (const Error&) {
    if (!failure) throw;
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace stepwell
