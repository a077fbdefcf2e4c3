#pragma once

#include <stepwell/error.h>

#include <atomic>
#include <string>
#include <vector>

#include "storage/stores/cloud/http.h"
#include "storage/stores/cloud/settings.h"

namespace stepwell::cloud {

// What all the requests of one store share. Thread-safe.
struct Session {
  // `ca_setting` is where users name a certificate authority, for messages.
  Session(Env machine, Variables settings, std::string ca_file, std::string_view ca_setting);

  // The date at the service, which signatures and expiry times follow whatever this host says.
  [[nodiscard]] std::int64_t server_unix_ms() const;

  // Takes the service's date from one of its answers.
  void learn_date(const HttpResponse& response);

  const Env env;
  const Variables variables;
  const std::string ca_hint;
  const Duration timeout;
  const bool anonymous;
  HttpClient http;
  WindowBudget windows{kWindowCount};
  std::atomic<std::int64_t> clock_offset_ms = 0;
  std::atomic<bool> has_reached_store = false;
};

// One thing asked of a service, through all its tries: the retry policy, and the wording of
// failures. For one thread.
class Call {
 public:
  // `action` follows the word "cannot": "read s3://bucket/key".
  Call(Session& session, const Clock& clock, std::string action);

  // A step on the way, such as fetching a token, with a deadline of its own.
  [[nodiscard]] Call step(std::string_view action) const;

  [[nodiscard]] Session& session() const { return session_; }
  [[nodiscard]] const Clock& clock() const { return clock_; }
  [[nodiscard]] Duration time_left() const;

  // Gives up sooner than the session would.
  void hurry(Duration timeout);

  // For a request that the server works on for long. Lets it be silent for `silence`, and gives
  // each try many times the timeout while the server keeps the connection alive.
  void expect_long_work(Duration silence);

  // One try. Throws if the failure is one that no retry can mend.
  [[nodiscard]] HttpResponse send(const HttpRequest& request);

  // Tries until the answer is not a transient failure.
  [[nodiscard]] HttpResponse send_until_answered(const HttpRequest& request);

  // Waits before the next try, or throws kStorage or kTimeout if the deadline leaves no room for
  // one. `cause` is what went wrong with `response`.
  void back_off(const HttpResponse& response, std::string_view cause,
                Duration at_least = Duration::zero());

  // Starts the deadline again, for a transfer that has made lasting progress.
  void renew();

  // Keeps `secret` out of everything that this call quotes.
  void hide(std::string secret);
  [[nodiscard]] std::string quote(std::string_view server_text) const;

  // "host answered 503 SlowDown: Reduce your request rate", or why there was no answer.
  [[nodiscard]] std::string describe(const HttpResponse& response, std::string_view code = {},
                                     std::string_view message = {}) const;

  [[nodiscard]] Error error(ErrorCode code, std::string_view cause) const;

 private:
  Session& session_;
  const Clock& clock_;
  std::string action_;
  Duration timeout_;
  Duration stall_;
  Duration least_try_{0};
  Instant start_;
  int failures_ = 0;
  bool warned_ = false;
  std::string host_;
  std::vector<std::string> secrets_;
};

}  // namespace stepwell::cloud
