#include "storage/stores/cloud/credential.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"

namespace stepwell::cloud {
namespace {

using namespace std::chrono_literals;

constexpr std::int64_t kMarginMs = 5 * 60 * 1000;
// While the old credential works, a slow source must not hold up a request for long.
constexpr Duration kEarlyFetchTimeout = 10s;
constexpr std::int64_t kLongestQuietMs = 30'000;

}  // namespace

CredentialCache::Need CredentialCache::need(const Call& call) {
  const std::scoped_lock lock(mutex_);
  if (!current_ || refused_) return Need::kNow;
  if (!current_->expires_unix_ms || call.clock().now() < quiet_until_) return Need::kNone;
  const std::int64_t left = *current_->expires_unix_ms - call.session().server_unix_ms();
  if (left <= 0) return Need::kNow;
  return left < kMarginMs ? Need::kSoon : Need::kNone;
}

void CredentialCache::refresh(const Call& call, Need why) {
  // Only the holder of `fetching_` writes `current_`.
  std::optional<Credential> fresh;
  try {
    Call fetching = call;
    if (why == Need::kSoon) fetching.hurry(kEarlyFetchTimeout);
    fresh = fetch_(fetching, current_.has_value());
  } catch (const Error& error) {
    if (why == Need::kNow || error.code() == ErrorCode::kInterrupted) throw;
    call.session().env.log.warn("using the old credentials until they expire, but after that: {}",
                                error.what());
  }
  const std::scoped_lock lock(mutex_);
  if (fresh) {
    current_ = std::move(fresh);
    refused_ = false;
  }
  const std::int64_t left = current_->expires_unix_ms.value_or(0) - call.session().server_unix_ms();
  // Sources hand out the same credential until shortly before it ends; do not ask at every request.
  const std::chrono::milliseconds quiet(std::clamp<std::int64_t>(left / 2, 100, kLongestQuietMs));
  quiet_until_ = call.clock().now() + quiet;
}

Credential CredentialCache::get(Call& call) {
  for (Need why = need(call); why != Need::kNone; why = need(call)) {
    if (const std::unique_lock lock(fetching_, std::try_to_lock); lock) {
      why = need(call);
      if (why != Need::kNone) refresh(call, why);
      break;
    }
    if (why == Need::kSoon) break;
    call.clock().sleep(2ms);  // the other thread's fetch has a deadline
  }
  const std::scoped_lock lock(mutex_);
  call.hide(current_->secret);
  call.hide(current_->token);
  return *current_;
}

bool CredentialCache::replace(Call& call, const Credential& refused) {
  {
    const std::scoped_lock lock(mutex_);
    if (current_ == refused) refused_ = true;
  }
  const Credential fresh = get(call);
  return fresh != refused || fresh.expires_unix_ms.has_value();
}

bool answers_at_all(const Call& call, const HttpRequest& request) {
  // In a new pod the server takes some seconds to listen.
  const bool in_pod = !call.session().variables.get("KUBERNETES_SERVICE_HOST").empty();
  const Instant deadline =
      call.clock().now() + std::min<Duration>(in_pod ? 30s : 3s, call.time_left());
  do {
    const HttpResponse response = call.session().http.send(request, {2s, 2s}, call.clock());
    if (response.status != 0) return response.ok() || response.is_transient();
    call.clock().sleep(250ms);
  } while (call.clock().now() < deadline);
  return false;
}

Fields json_fields(std::string_view text, ErrorCode code, std::string_view what) {
  const Json object = parse_json(text, code, what);
  if (!object.is_object()) throw make_error(code, "{} is not a JSON object", what);
  Fields fields;
  for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
    if (value.is_string()) fields[name] = value.get<std::string>();
    if (value.is_number()) fields[name] = dump_json(value);
  }
  return fields;
}

}  // namespace stepwell::cloud
