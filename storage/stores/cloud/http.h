#pragma once

#include <sys/types.h>

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/env.h"
#include "storage/stores/cloud/encoding.h"
#include "storage/stores/cloud/payload.h"

namespace stepwell::cloud {

struct Url {
  std::string scheme;     // "http" or "https"
  std::string host;       // in lower case; an IPv6 address has its brackets
  std::string authority;  // the host, and the port unless it is the usual one
  std::string path;       // as written, and at least "/"
  std::string query;      // with its "?", or empty

  // Throws kInvalid, naming `setting` but not its value, which may hold a password.
  [[nodiscard]] static Url parse(const std::string& text, std::string_view setting);

  [[nodiscard]] std::string origin() const { return scheme + "://" + authority; }
  [[nodiscard]] std::string text() const { return origin() + path + query; }

  // The path with no slash at its end, to append to.
  [[nodiscard]] std::string base_path() const;
};

struct HttpRequest {
  std::string method = "GET";
  std::string url;
  Fields headers{};
  Payload* body = nullptr;
  std::uint64_t limit = 16 * kMiB;  // of a successful answer's body
  MutableBytes into{};              // if not empty, takes that body, and is the limit
  bool direct = false;              // ignore any proxy, as a link-local service needs
};

struct HttpResponse {
  enum class Failure {
    kNone,
    kUnreachable,  // nothing was sent
    kBroken,       // the request may have been carried out
    kStalled,      // so may this one, now or later
    kRefused,      // we would not go on, and trying again cannot help: a bad certificate, say
  };

  Failure failure = Failure::kNone;
  std::string failure_text;
  int status = 0;  // 0 after a failure
  Fields headers;
  std::string body;
  std::uint64_t received = 0;                   // bytes of body kept, here or in `into`
  bool too_long = false;                        // the rest was not fetched
  std::optional<std::int64_t> clock_offset_ms;  // the server's date minus this host's

  [[nodiscard]] bool ok() const { return status >= 200 && status < 300; }
  [[nodiscard]] std::string header(std::string_view name) const { return field(headers, name); }

  // Whether any server may answer differently next time.
  [[nodiscard]] bool is_transient() const;

  // How long the server asks us to stay away.
  [[nodiscard]] Duration retry_after() const;
};

struct HttpLimits {
  Duration stall;  // with no byte sent or received
  Duration total;  // to which each 16 KiB that moves adds a second
};

// Single HTTP/1.1 exchanges over reused connections. Verifies TLS, follows no redirect and uses no
// signals. Thread-safe.
class HttpClient {
 public:
  // An empty `ca_file` means the system's authorities.
  explicit HttpClient(std::string ca_file);
  ~HttpClient();

  // Throws only what `clock` or the request's body throws, and kInvalid for a broken header.
  [[nodiscard]] HttpResponse send(const HttpRequest& request, const HttpLimits& limits,
                                  const Clock& clock);

 private:
  struct Connection;

  [[nodiscard]] std::unique_ptr<Connection> borrow();
  void disown_after_fork();

  std::string ca_file_;
  std::string system_ca_file_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Connection>> idle_;
  pid_t process_;
};

}  // namespace stepwell::cloud
