#include "storage/stores/cloud/call.h"

#include <algorithm>
#include <cstdlib>

#include "base/error.h"

namespace stepwell::cloud {
namespace {

using namespace std::chrono_literals;
using Failure = HttpResponse::Failure;

constexpr std::string_view kTimeoutVariable = "STEPWELL_STORAGE_TIMEOUT";
constexpr Duration kDefaultTimeout = 2min;
constexpr Duration kFirstStall = 30s;
constexpr Duration kFirstPause = 50ms;
constexpr Duration kLongestPause = 10s;
constexpr Duration kQuietTime = 3s;
constexpr int kLongWorkTimeouts = 15;
// An address that has never answered is more likely mistyped than down.
constexpr Duration kFirstContact = 10s;

Duration timeout_setting(const Variables& variables) {
  const std::string text = variables.get(kTimeoutVariable);
  if (text.empty()) return kDefaultTimeout;
  Duration timeout{};
  try {
    timeout = parse_duration(text);
  } catch (const Error& error) {
    throw make_error(ErrorCode::kInvalid, "{}: {}", kTimeoutVariable, error.what());
  }
  if (timeout < 100ms || timeout > 24h) {
    throw make_error(ErrorCode::kInvalid, "{} must be between 100 ms and 24 h", kTimeoutVariable);
  }
  return timeout;
}

}  // namespace

Session::Session(Env machine, Variables settings, std::string ca_file, std::string_view ca_setting)
    : env(std::move(machine)),
      variables(std::move(settings)),
      ca_hint(ca_setting),
      timeout(timeout_setting(variables)),
      anonymous(variables.is_true("STEPWELL_STORAGE_ANONYMOUS")),
      http(ca_file.empty() ? variables.get("SSL_CERT_FILE") : std::move(ca_file)) {}

std::int64_t Session::server_unix_ms() const { return env.clock->unix_ms() + clock_offset_ms; }

void Session::learn_date(const HttpResponse& response) {
  constexpr std::int64_t kToleranceMs = 60'000;
  if (!response.clock_offset_ms) return;
  if (std::abs(*response.clock_offset_ms - clock_offset_ms) > kToleranceMs) {
    clock_offset_ms = *response.clock_offset_ms;
  }
}

Call::Call(Session& session, const Clock& clock, std::string action)
    : session_(session),
      clock_(clock),
      action_(std::move(action)),
      timeout_(session.timeout),
      stall_(std::min(kFirstStall, timeout_ / 4)),
      start_(clock.now()) {}

Call Call::step(std::string_view action) const {
  Call inner(session_, clock_, fmt::format("{}: cannot {}", action_, action));
  inner.hurry(timeout_);
  return inner;
}

Duration Call::time_left() const { return timeout_ - (clock_.now() - start_); }

void Call::hurry(Duration timeout) {
  timeout_ = std::min(timeout_, timeout);
  stall_ = std::min(stall_, timeout_ / 4);
}

void Call::expect_long_work(Duration silence) {
  least_try_ = kLongWorkTimeouts * timeout_;
  stall_ = std::clamp(silence, stall_, least_try_);
}

void Call::renew() {
  start_ = clock_.now();
  failures_ = 0;
}

HttpResponse Call::send(const HttpRequest& request) {
  const std::size_t host = request.url.find("://") + 3;
  host_ = request.url.substr(host, request.url.find('/', host) - host);
  const Duration total = std::max({time_left(), least_try_, std::min(kFirstStall, timeout_ / 4)});
  HttpResponse response = session_.http.send(request, {std::min(stall_, total), total}, clock_);
  if (response.failure == Failure::kRefused) {
    const bool is_tls = request.url.starts_with("https:");
    throw error(
        ErrorCode::kInvalid,
        describe(response) +
            (is_tls ? "; if the server has its own certificate authority, name that file in " +
                          session_.ca_hint
                    : ""));
  }
  // The server may only be slow.
  if (response.failure == Failure::kStalled)
    stall_ = std::min(stall_ * 2, std::max(timeout_, least_try_));
  return response;
}

HttpResponse Call::send_until_answered(const HttpRequest& request) {
  while (true) {
    HttpResponse response = send(request);
    if (!response.is_transient()) return response;
    back_off(response, describe(response));
  }
}

void Call::back_off(const HttpResponse& response, std::string_view cause, Duration at_least) {
  const Duration ceiling =
      std::min({kFirstPause * (1 << std::min(failures_, 16)), kLongestPause, timeout_ / 8});
  const double jitter = static_cast<double>(session_.env.random() % 1024) / 1024;
  const Duration asked = std::max(at_least, response.retry_after());
  const Duration pause = asked + from_seconds(to_seconds(ceiling) * (1 + jitter) / 2);
  ++failures_;

  const Duration spent = clock_.now() - start_;
  const bool never_reached =
      response.failure == Failure::kUnreachable && !session_.has_reached_store;
  const Duration allowed = never_reached ? std::min(timeout_, kFirstContact) : timeout_;
  // A process that was suspended past its deadline still gets a second try.
  if (asked > allowed || (failures_ > 1 && spent + pause > allowed)) {
    std::string advice = never_reached ? "check the address and the network"
                                       : fmt::format("{} sets how long to try", kTimeoutVariable);
    if (asked > allowed) {
      advice = fmt::format("it asks for a pause of {}, and {}", format_duration(asked), advice);
    }
    throw error(response.failure == Failure::kStalled ? ErrorCode::kTimeout : ErrorCode::kStorage,
                fmt::format("{} (gave up at try {}, after {}; {})", cause, failures_,
                            format_duration(spent), advice));
  }
  if (!warned_ && spent + pause > kQuietTime) {
    warned_ = true;
    session_.env.log.warn("cannot {} yet: {}; trying for up to {}", action_, cause,
                          format_duration(allowed));
  }
  clock_.sleep(pause);
}

void Call::hide(std::string secret) {
  if (std::ranges::find(secrets_, secret) == secrets_.end()) secrets_.push_back(std::move(secret));
}

std::string Call::quote(std::string_view server_text) const {
  return quotable(server_text, secrets_);
}

std::string Call::describe(const HttpResponse& response, std::string_view code,
                           std::string_view message) const {
  if (response.failure != Failure::kNone) {
    return fmt::format("{}: {}", host_, quote(response.failure_text));
  }
  std::string text = fmt::format("{} answered {}", host_, response.status);
  if (!code.empty()) text += " " + quote(code);
  if (!message.empty()) text += ": " + quote(message);
  return text;
}

Error Call::error(ErrorCode code, std::string_view cause) const {
  return make_error(code, "cannot {}: {}", action_, cause);
}

}  // namespace stepwell::cloud
