#include "storage/stores/cloud/http.h"

#include <curl/curl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <exception>

#include "base/error.h"
#include "base/text.h"

namespace stepwell::cloud {
namespace {

using Failure = HttpResponse::Failure;
using HeaderList = std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)>;

constexpr std::uint64_t kLongestErrorBody = 64 * kKiB;
constexpr std::uint64_t kLongestHeaders = 256 * kKiB;
constexpr double kSlowestBytesPerSecond = 16 * kKiB;
constexpr long kTransferBuffer = 512 * kKiB;
constexpr std::size_t kMostIdleConnections = 32;
constexpr int kPollMs = 50;

void start_curl() {
  static const CURLcode result = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (result != CURLE_OK) {
    throw make_error(ErrorCode::kFailed, "cannot start libcurl: {}", curl_easy_strerror(result));
  }
}

// libcurl knows only the place of the system that built it, which a wheel has left behind. Empty if
// this host has no such file.
std::string find_system_authorities() {
  start_curl();
  for (const char* file : {
           "/etc/ssl/certs/ca-certificates.crt",                 // Debian, Ubuntu, Arch
           "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  // Red Hat and its kin
           "/etc/pki/tls/certs/ca-bundle.crt",                   // its older name
           "/etc/ssl/ca-bundle.pem",                             // SUSE
           "/var/lib/ca-certificates/ca-bundle.pem",             // what that links to
           "/etc/ssl/cert.pem",
           curl_version_info(CURLVERSION_NOW)->cainfo,
       }) {
    if (file != nullptr && access(file, R_OK) == 0) return file;
  }
  return "";
}

std::optional<std::int64_t> parse_http_date(const std::string& text) {
  const std::int64_t seconds = curl_getdate(text.c_str(), nullptr);
  return seconds > 0 ? std::optional(seconds * 1000) : std::nullopt;
}

HeaderList header_list(const HttpRequest& request) {
  Fields headers = request.headers;
  headers.try_emplace("expect");  // an empty value stops curl from adding its own
  headers.try_emplace("user-agent", fmt::format("stepwell/{}", version()));
  HeaderList list(nullptr, curl_slist_free_all);
  for (const auto& [name, value] : headers) {
    if (value.find_first_of(std::string_view("\r\n\0", 3)) != std::string::npos) {
      throw make_error(ErrorCode::kInvalid,
                       "the {} header would hold a line break; check the credentials", name);
    }
    curl_slist* longer = curl_slist_append(list.get(), fmt::format("{}: {}", name, value).c_str());
    if (longer == nullptr) throw std::bad_alloc();
    if (!list) list.reset(longer);
  }
  return list;
}

Failure failure_of(CURLcode code) {
  switch (code) {
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
    case CURLE_SSL_CONNECT_ERROR:
      return Failure::kUnreachable;
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
      return Failure::kRefused;
    default:
      return Failure::kBroken;
  }
}

// One request and its answer, on an easy handle.
class Exchange {
 public:
  Exchange(const HttpRequest& request, const Clock& clock, CURLM* multi, CURL* easy)
      : request_(request), clock_(clock), multi_(multi), easy_(easy), list_(header_list(request)) {
    set(CURLOPT_URL, request.url.c_str());
    set(CURLOPT_PROTOCOLS_STR, "http,https");
    set(CURLOPT_PATH_AS_IS, 1L);
    set(CURLOPT_CUSTOMREQUEST, request.method.c_str());
    set(CURLOPT_HTTPHEADER, list_.get());
    // HTTP/2 would put parallel transfers on one connection, which is slower.
    set(CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_QUICK_EXIT, 1L);  // a deadline need not wait for a name lookup
    set(CURLOPT_TCP_KEEPALIVE, 1L);
    set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    set(CURLOPT_BUFFERSIZE, kTransferBuffer);
    set(CURLOPT_ERRORBUFFER, error_text_);
    set(CURLOPT_HEADERFUNCTION, &callback<&Exchange::take_header, 0>);
    set(CURLOPT_HEADERDATA, this);
    set(CURLOPT_WRITEFUNCTION, &callback<&Exchange::take_body, 0>);
    set(CURLOPT_WRITEDATA, this);
    if (request.direct) set(CURLOPT_NOPROXY, "*");
    if (request.method != "PUT" && request.method != "POST") return;
    set(CURLOPT_UPLOAD, 1L);
    set(CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(request.body ? request.body->size() : 0));
    set(CURLOPT_UPLOAD_BUFFERSIZE, kTransferBuffer);
    set(CURLOPT_READFUNCTION, &callback<&Exchange::give_body, CURL_READFUNC_ABORT>);
    set(CURLOPT_READDATA, this);
    set(CURLOPT_SEEKFUNCTION, &rewind);
    set(CURLOPT_SEEKDATA, this);
  }

  ~Exchange() {
    curl_multi_remove_handle(multi_, easy_);
    curl_easy_reset(easy_);
  }

  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  void trust_system(const std::string& ca_file) {
    for (const CURLoption option : {CURLOPT_CAINFO, CURLOPT_PROXY_CAINFO}) {
      set(option, ca_file.empty() ? nullptr : ca_file.c_str());
    }
    set(CURLOPT_CAPATH, "/etc/ssl/certs");
    set(CURLOPT_PROXY_CAPATH, "/etc/ssl/certs");
  }

  // For the server. A proxy is still checked against the system's.
  void trust_only(const std::string& ca_file) {
    set(CURLOPT_CAINFO, ca_file.c_str());
    set(CURLOPT_CAPATH, static_cast<const char*>(nullptr));
  }

  HttpResponse run(const HttpLimits& limits) {
    check(curl_multi_add_handle(multi_, easy_));
    const Instant start = clock_.now();
    Instant last_progress = start;
    Instant last_asked = start;
    while (true) {
      const std::uint64_t moved_before = moved_;
      int running = 0;
      check(curl_multi_perform(multi_, &running));
      if (thrown_) std::rethrow_exception(thrown_);
      if (running == 0) return finish();

      const Instant now = clock_.now();
      if (moved_ != moved_before) last_progress = now;
      if (now - last_progress > limits.stall) {
        return failed(Failure::kStalled, describe_silence(limits.stall));
      }
      const Duration earned = from_seconds(static_cast<double>(moved_) / kSlowestBytesPerSecond);
      if (now - start > limits.total + earned) {
        return failed(Failure::kStalled, fmt::format("only {} moved in {}", format_bytes(moved_),
                                                     format_duration(now - start)));
      }
      if (now - last_asked >= std::chrono::milliseconds(kPollMs)) {
        clock_.sleep(Duration::zero());
        last_asked = now;
      }
      check(curl_multi_poll(multi_, nullptr, 0, kPollMs, nullptr));
    }
  }

 private:
  template <typename Value>
  void set(CURLoption option, Value value) {
    curl_easy_setopt(easy_, option, value);
  }

  static void check(CURLMcode code) {
    if (code == CURLM_OK) return;
    throw make_error(ErrorCode::kStorage, "libcurl failed: {}", curl_multi_strerror(code));
  }

  // No exception may pass through libcurl.
  template <std::size_t (Exchange::*Method)(char*, std::size_t), std::size_t Abort>
  static std::size_t callback(char* data, std::size_t size, std::size_t count, void* self) {
    auto& exchange = *static_cast<Exchange*>(self);
    try {
      const std::size_t done = (exchange.*Method)(data, size * count);
      exchange.moved_ += done;
      return done;
    } catch (...) {
      exchange.thrown_ = std::current_exception();
      return Abort;
    }
  }

  // curl sends a request again by itself when a reused connection turns out to be closed.
  static int rewind(void* self, curl_off_t offset, int origin) {
    if (origin != SEEK_SET) return CURL_SEEKFUNC_CANTSEEK;
    static_cast<Exchange*>(self)->sent_ = static_cast<std::uint64_t>(offset);
    return CURL_SEEKFUNC_OK;
  }

  std::size_t give_body(char* out, std::size_t size) {
    const Bytes piece = request_.body != nullptr ? request_.body->from(sent_) : Bytes();
    size = std::min(size, piece.size());
    if (size > 0) std::memcpy(out, piece.data(), size);
    sent_ += size;
    return size;
  }

  std::size_t take_header(char* data, std::size_t size) {
    header_bytes_ += size;
    if (header_bytes_ > kLongestHeaders) return 0;
    const std::string_view line(data, size);
    if (line.starts_with("HTTP/")) {
      response_.headers.clear();
      const std::string_view status = line.substr(line.find(' ') + 1, 3);
      response_.status = static_cast<int>(parse_integer(status).value_or(0));
    } else if (const std::size_t colon = line.find(':'); colon != std::string_view::npos) {
      const std::string name = to_lower(line.substr(0, colon));
      const std::string& value = response_.headers[name] = trimmed(line.substr(colon + 1));
      if (const auto date = name == "date" ? parse_http_date(value) : std::nullopt) {
        response_.clock_offset_ms = *date - clock_.unix_ms();
      }
    }
    return size;
  }

  std::size_t take_body(char* data, std::size_t size) {
    const bool in_place = response_.ok() && !request_.into.empty();
    std::uint64_t limit = response_.ok() ? request_.limit : kLongestErrorBody;
    if (in_place) limit = request_.into.size();
    const std::size_t kept = std::min<std::uint64_t>(size, limit - response_.received);
    if (in_place) {
      std::memcpy(request_.into.data() + response_.received, data, kept);
    } else {
      response_.body.append(data, kept);
    }
    response_.received += kept;
    response_.too_long = kept < size;
    return kept;
  }

  // Compute nodes often sit behind a firewall that drops packets without a word.
  [[nodiscard]] std::string describe_silence(Duration time) const {
    long request_bytes = 0;
    curl_easy_getinfo(easy_, CURLINFO_REQUEST_SIZE, &request_bytes);
    if (request_bytes > 0 || request_.direct) return "no answer for " + format_duration(time);
    return fmt::format("no connection in {}; if a firewall is in the way, name a proxy in {}_proxy",
                       format_duration(time), request_.url.substr(0, request_.url.find(':')));
  }

  HttpResponse finish() {
    int queued = 0;
    const CURLMsg* message = curl_multi_info_read(multi_, &queued);
    const CURLcode code = message != nullptr ? message->data.result : CURLE_RECV_ERROR;
    if (code == CURLE_OK || response_.too_long) return std::move(response_);
    return failed(failure_of(code), error_text_[0] != 0 ? error_text_ : curl_easy_strerror(code));
  }

  static HttpResponse failed(Failure failure, std::string text) {
    return {.failure = failure, .failure_text = std::move(text)};
  }

  const HttpRequest& request_;
  const Clock& clock_;
  CURLM* multi_;
  CURL* easy_;
  HeaderList list_;
  HttpResponse response_;
  std::uint64_t sent_ = 0;
  std::uint64_t moved_ = 0;
  std::uint64_t header_bytes_ = 0;
  std::exception_ptr thrown_;
  char error_text_[CURL_ERROR_SIZE] = {};
};

}  // namespace

Url Url::parse(const std::string& text, std::string_view setting) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> parsed(curl_url(), curl_url_cleanup);
  if (!parsed) throw std::bad_alloc();
  const bool valid = curl_url_set(parsed.get(), CURLUPART_URL, text.c_str(), 0) == CURLUE_OK;
  const auto part = [&](CURLUPart which, std::string_view mark = {}, unsigned flags = 0) {
    char* raw = nullptr;
    if (curl_url_get(parsed.get(), which, &raw, flags) != CURLUE_OK) return std::string();
    const std::unique_ptr<char, decltype(&curl_free)> owned(raw, curl_free);
    return std::string(mark) + raw;
  };
  Url url{.scheme = part(CURLUPART_SCHEME), .host = to_lower(part(CURLUPART_HOST))};
  if (!valid || url.host.empty() || (url.scheme != "http" && url.scheme != "https")) {
    throw make_error(ErrorCode::kInvalid, "{} must be a URL such as https://host:9000", setting);
  }
  if (!part(CURLUPART_USER, "@").empty() || !part(CURLUPART_PASSWORD, ":").empty()) {
    throw make_error(ErrorCode::kInvalid,
                     "{} holds a user name or password; take it out of the URL", setting);
  }
  url.authority = url.host + part(CURLUPART_PORT, ":", CURLU_NO_DEFAULT_PORT);
  url.path = part(CURLUPART_PATH);
  url.query = part(CURLUPART_QUERY, "?");
  return url;
}

std::string Url::base_path() const { return path.substr(0, path.find_last_not_of('/') + 1); }

bool HttpResponse::is_transient() const {
  if (failure != Failure::kNone) return failure != Failure::kRefused;
  return status == 408 || status == 429 ||
         (status >= 500 && status != 501 && status != 505 && status != 507);
}

Duration HttpResponse::retry_after() const {
  const std::string text = header("retry-after");
  if (text.empty()) return Duration::zero();
  std::optional<std::int64_t> seconds = parse_integer(text);
  const auto then = parse_http_date(text);
  const auto now = parse_http_date(header("date"));
  if (!seconds && then && now) seconds = (*then - *now) / 1000;
  return std::chrono::seconds(std::clamp<std::int64_t>(seconds.value_or(0), 0, 86400));
}

// The multi handle keeps the open sockets, and lets us wake for deadlines and interruptions.
struct HttpClient::Connection {
  std::unique_ptr<CURLM, decltype(&curl_multi_cleanup)> multi{curl_multi_init(),
                                                              curl_multi_cleanup};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> easy{curl_easy_init(), curl_easy_cleanup};
};

HttpClient::HttpClient(std::string ca_file)
    : ca_file_(std::move(ca_file)),
      system_ca_file_(find_system_authorities()),
      process_(getpid()) {}

HttpClient::~HttpClient() { disown_after_fork(); }

// Using or closing the parent's connections in a forked child would break them for the parent.
void HttpClient::disown_after_fork() {
  if (process_ == getpid()) return;
  for (auto& connection : idle_) {
    [[maybe_unused]] const Connection* parents = connection.release();
  }
  idle_.clear();
  process_ = getpid();
}

std::unique_ptr<HttpClient::Connection> HttpClient::borrow() {
  const std::scoped_lock lock(mutex_);
  disown_after_fork();
  if (idle_.empty()) {
    auto fresh = std::make_unique<Connection>();
    if (!fresh->multi || !fresh->easy) throw std::bad_alloc();
    return fresh;
  }
  std::unique_ptr<Connection> connection = std::move(idle_.back());
  idle_.pop_back();
  return connection;
}

HttpResponse HttpClient::send(const HttpRequest& request, const HttpLimits& limits,
                              const Clock& clock) {
  std::unique_ptr<Connection> connection = borrow();
  HttpResponse response;
  {
    Exchange exchange(request, clock, connection->multi.get(), connection->easy.get());
    exchange.trust_system(system_ca_file_);
    if (!ca_file_.empty()) exchange.trust_only(ca_file_);
    response = exchange.run(limits);
  }
  if (response.failure == Failure::kRefused && ca_file_.empty() && system_ca_file_.empty()) {
    response.failure_text += "; this host has no list of authorities, so install ca-certificates";
  }
  const std::scoped_lock lock(mutex_);
  if (response.failure == Failure::kStalled) {
    // Whatever dropped this connection without a word has probably dropped the idle ones too.
    idle_.clear();
  } else if (response.status < 500 && idle_.size() < kMostIdleConnections) {
    idle_.push_back(std::move(connection));
  }
  return response;
}

}  // namespace stepwell::cloud
