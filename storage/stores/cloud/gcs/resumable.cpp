#include "storage/stores/cloud/gcs/resumable.h"

#include <algorithm>

#include "base/json.h"
#include "storage/stores/cloud/crypto.h"

namespace stepwell::cloud {
namespace {

// Both chunk sizes are multiples of 256 KiB, as the service demands.
constexpr std::uint64_t kChunkFromMemory = 64 * kMiB;
constexpr std::string_view kPermission = "storage.objects.create";

class Upload {
 public:
  Upload(GcsClient& client, Call& call, const std::string& name, const ByteSource& source)
      : client_(client), call_(call), name_(name), source_(source) {}

  // Returns why the upload must start again, or nothing once the object is stored.
  std::optional<std::string> run() {
    begin();
    std::uint64_t stored = 0;
    std::uint64_t furthest = 0;
    bool is_known = true;  // after a failure only the server knows how much it has
    std::optional<Error> refusal;
    while (true) {
      const bool sends = is_known && stored < source_.size();
      const HttpResponse response = sends ? send_chunk(stored) : ask_status();
      if (const Fields object = object_resource(response); !object.empty()) return check(object);
      std::string cause = describe_gcs(call_, response);
      if (response.status == 404 || response.status == 410 || is_checksum_refusal(response)) {
        return cause;
      }
      const bool was_known = std::exchange(is_known, response.status == 308);
      if (is_known) {
        stored = stored_by(response);
        if (stored > furthest) {
          furthest = stored;
          refusal.reset();
          call_.renew();
          continue;
        }
        if (refusal) throw Error(*refusal);
        if (!was_known) continue;
        cause += " and kept nothing new";
      } else if (!response.ok() && !response.is_transient() && response.status != 409) {
        refusal = client_.explain(call_, response, kPermission, "the upload session");
        // A chunk whose answer was lost can arrive twice, and some servers call that a bad request.
        if (!sends || response.status != 400) throw Error(*refusal);
      }
      call_.back_off(response, cause);
    }
  }

 private:
  void begin() {
    const std::string metadata = dump_json({{"name", name_}});
    Payload body(bytes_of(metadata));
    const HttpResponse response = client_.send(
        call_, {.http = {.method = "POST",
                         .url = fmt::format("/upload{}?uploadType=resumable&name={}",
                                            client_.objects_path(), url_encode(name_)),
                         .headers = {{"content-type", "application/json; charset=UTF-8"},
                                     {"x-upload-content-type", "application/octet-stream"},
                                     {"x-upload-content-length", std::to_string(source_.size())}},
                         .body = &body},
                .permission = kPermission,
                .is_sound = [](const auto& answer) { return !answer.header("location").empty(); }});
    // The data goes to the host that we chose, whichever one the answer names.
    const Url url = Url::parse(response.header("location"), "the server's upload address");
    session_path_ = url.path + url.query;
    if (const std::size_t at = url.query.find("upload_id="); at != std::string::npos) {
      const std::string id = url.query.substr(at + 10, url.query.find('&', at) - at - 10);
      call_.hide(id);
      call_.hide(form_decode(id));
    }
  }

  HttpResponse send_chunk(std::uint64_t offset) {
    const std::uint64_t total = source_.size();
    const std::uint64_t size =
        std::min(total - offset, source_.data() != nullptr ? kChunkFromMemory : kWindowSize);
    Payload body(source_, offset, size, call_.session().windows, call_.clock());
    body.scan([&](Bytes piece) { crc_ = crc32c(piece, crc_); }, summed_ - offset);
    summed_ = std::max(summed_, offset + size);
    HttpRequest request{.method = "PUT", .url = session_path_, .body = &body};
    request.headers["content-range"] =
        fmt::format("bytes {}-{}/{}", offset, offset + size - 1, total);
    if (offset + size == total) request.headers["x-goog-hash"] = "crc32c=" + crc32c_text(crc_);
    return client_.send_once(call_, std::move(request));
  }

  HttpResponse ask_status() {
    return client_.send_once(
        call_, {.method = "PUT",
                .url = session_path_,
                .headers = {{"content-range", fmt::format("bytes */{}", source_.size())}}});
  }

  [[nodiscard]] std::uint64_t stored_by(const HttpResponse& response) const {
    const std::string range = response.header("range");
    if (range.empty()) return 0;
    constexpr std::string_view kStart = "bytes=0-";
    const auto last =
        range.starts_with(kStart) ? parse_size(range.substr(kStart.size())) : std::nullopt;
    if (!last || *last >= summed_) {
      throw call_.error(ErrorCode::kStorage,
                        fmt::format("the server claims to have '{}' of the {} bytes sent",
                                    call_.quote(range), summed_));
    }
    return *last + 1;
  }

  std::optional<std::string> check(const Fields& object) {
    if (summed_ == source_.size() && parse_size(field(object, "size")) == summed_ &&
        field(object, "crc32c") == crc32c_text(crc_)) {
      return std::nullopt;
    }
    client_.send(call_, {.http = {.method = "DELETE",
                                  .url = client_.objects_path() + '/' + url_encode(name_)},
                         .permission = "storage.objects.delete, to remove a damaged upload",
                         .allow = {404},
                         .changes_object = true});
    return "the stored object's CRC32C differs from what was sent";
  }

  GcsClient& client_;
  Call& call_;
  const std::string& name_;
  const ByteSource& source_;
  std::string session_path_;
  std::uint64_t summed_ = 0;  // how many bytes `crc_` covers
  std::uint32_t crc_ = 0;
};

}  // namespace

void upload_resumably(GcsClient& client, Call& call, const std::string& name,
                      const ByteSource& source) {
  for (int tries = 1;; ++tries) {
    const std::optional<std::string> cause = Upload(client, call, name, source).run();
    if (!cause) return;
    if (tries == 3) throw call.error(ErrorCode::kStorage, *cause + " (in three uploads in a row)");
    call.renew();
  }
}

}  // namespace stepwell::cloud
