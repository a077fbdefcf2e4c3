#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "storage/stores/cloud/call.h"

namespace stepwell::cloud {

// An AWS key, or an OAuth token alone.
struct Credential {
  std::string source;  // "profile 'ml'", for messages
  std::string key_id{};
  std::string secret{};
  std::string token{};
  std::optional<std::int64_t> expires_unix_ms{};  // by the service's clock

  bool operator==(const Credential&) const = default;
};

// Fetches a credential when it is first needed, and again before it expires. Thread-safe.
class CredentialCache {
 public:
  // The flag says whether a fetch has worked before.
  using Fetch = std::function<Credential(const Call&, bool)>;

  explicit CredentialCache(Fetch fetch) : fetch_(std::move(fetch)) {}

  // Also hides the credential's secrets from what `call` quotes.
  [[nodiscard]] Credential get(Call& call);

  // The service says that `refused` has expired. False if its source has nothing newer to offer.
  [[nodiscard]] bool replace(Call& call, const Credential& refused);

 private:
  enum class Need { kNone, kSoon, kNow };

  [[nodiscard]] Need need(const Call& call);
  void refresh(const Call& call, Need why);

  Fetch fetch_;
  std::mutex fetching_;
  std::mutex mutex_;  // for what follows
  std::optional<Credential> current_;
  bool refused_ = false;
  Instant quiet_until_;
};

// Whether a metadata server is there at all. Most machines have none, so this soon gives up.
[[nodiscard]] bool answers_at_all(const Call& call, const HttpRequest& request);

// The strings and numbers at the top level of a JSON object.
// Throws `code`, naming `what` but quoting nothing, if `text` is no JSON object.
[[nodiscard]] Fields json_fields(std::string_view text, ErrorCode code, std::string_view what);

}  // namespace stepwell::cloud
