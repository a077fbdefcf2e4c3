#include "storage/stores/cloud/s3/multipart.h"

#include <algorithm>
#include <set>
#include <sstream>

#include "base/error.h"
#include "base/parallel.h"

namespace stepwell::cloud {
namespace {

constexpr std::uint64_t kMostParts = 10'000;
constexpr std::uint64_t kUploadThreads = 8;
constexpr std::uint64_t kCopyThreads = 32;
// Some servers join the parts by copying them, and say nothing meanwhile.
constexpr double kSlowestJoinBytesPerSecond = 50e6;
constexpr Duration kAbortTimeout = std::chrono::seconds(8);
constexpr std::string_view kTokenHeader = "x-amz-meta-stepwell-upload";

void abort_upload(S3Client& client, Call& call, const std::string& name, const std::string& id) {
  client.send(call, {.method = "DELETE",
                     .name = name,
                     .query = {{"uploadId", id}},
                     .permission = "s3:AbortMultipartUpload",
                     .allow = {"NoSuchUpload"}});
}

class Upload {
 public:
  // The parts come from `source`, or if that is null from `original`.
  Upload(S3Client& client, Session& session, const std::string& name, const std::string& url,
         const ByteSource* source, const CopySource* original)
      : client_(client),
        session_(session),
        name_(name),
        url_(url),
        source_(source),
        original_(original),
        size_(source != nullptr ? source->size() : original->size),
        part_size_(part_size_for(size_)),
        parts_(divide_up(size_, part_size_)) {}

  void run() {
    for (int tries = 0; tries < 3; ++tries) {
      if (try_once()) return;
    }
    throw make_error(ErrorCode::kStorage,
                     "cannot write {}: the server dropped the upload three times; check that "
                     "nothing else aborts uploads in this bucket",
                     url_);
  }

 private:
  // False if the upload was lost to a conflict or a clean-up, and must start again.
  bool try_once() {
    lost_ = false;
    token_ = session_.env.random_hex(32);
    begin();
    try {
      run_in_parallel(*session_.env.clock, parts_.size(),
                      source_ != nullptr ? kUploadThreads : kCopyThreads,
                      [&](std::uint64_t index, const Clock& clock) { send_part(index, clock); });
      if (!lost_ && complete()) return true;
    } catch (...) {
      abort();
      throw;
    }
    abort();
    return false;
  }

  struct Part {
    std::string etag;
    std::string crc32c;
  };

  [[nodiscard]] Call start(const Clock& clock) const { return {session_, clock, "write " + url_}; }

  void begin() {
    Call call = start(*session_.env.clock);
    S3Request request{.method = "POST",
                      .name = name_,
                      .query = {{"uploads", ""}},
                      .headers = {{std::string(kTokenHeader), token_},
                                  {"content-type", "application/octet-stream"}},
                      .permission = "s3:PutObject",
                      .result = "InitiateMultipartUploadResult"};
    if (source_ != nullptr && client_.uses_crc32c())
      request.headers["x-amz-checksum-algorithm"] = "CRC32C";
    id_ = client_.send(call, request).xml.document_element().child_value("UploadId");
    if (id_.empty()) throw call.error(ErrorCode::kStorage, "the server gave no upload id");
  }

  void send_part(std::uint64_t index, const Clock& clock) {
    if (lost_) return;
    const std::uint64_t offset = index * part_size_;
    const std::uint64_t size = std::min(part_size_, size_ - offset);
    S3Request request{.method = "PUT",
                      .name = name_,
                      .query = {{"partNumber", std::to_string(index + 1)}, {"uploadId", id_}},
                      .permission = "s3:PutObject",
                      .allow = {"NoSuchUpload"}};
    std::optional<Payload> body;
    if (source_ != nullptr) {
      request.body = &body.emplace(*source_, offset, size, session_.windows, clock);
      parts_[index].crc32c = client_.protect(request);
    } else {
      request.headers = {
          {"x-amz-copy-source", original_->path},
          {"x-amz-copy-source-if-match", original_->etag},
          {"x-amz-copy-source-range", fmt::format("bytes={}-{}", offset, offset + size - 1)}};
      request.permission = "s3:GetObject and s3:PutObject";
      request.result = "CopyPartResult";
    }
    Call call = start(clock);
    const S3Reply reply = client_.send(call, request);
    if (!reply.code.empty()) lost_ = true;
    parts_[index].etag =
        body ? reply.http.header("etag") : reply.xml.document_element().child_value("ETag");
  }

  bool complete() {
    pugi::xml_document xml;
    pugi::xml_node root = xml.append_child("CompleteMultipartUpload");
    root.append_attribute("xmlns") = "http://s3.amazonaws.com/doc/2006-03-01/";
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      pugi::xml_node part = root.append_child("Part");
      part.append_child("PartNumber").text() = i + 1;
      part.append_child("ETag").text() = parts_[i].etag.c_str();
      if (parts_[i].crc32c.empty()) continue;
      part.append_child("ChecksumCRC32C").text() = parts_[i].crc32c.c_str();
    }
    const std::string text = xml_text(xml);
    Payload body(bytes_of(text));
    Call call = start(*session_.env.clock);
    call.expect_long_work(from_seconds(static_cast<double>(size_) / kSlowestJoinBytesPerSecond));
    const S3Reply reply =
        client_.send(call, {.method = "POST",
                            .name = name_,
                            .query = {{"uploadId", id_}},
                            .headers = {{"content-type", "application/xml"}},
                            .body = &body,
                            .permission = "s3:PutObject",
                            .result = "CompleteMultipartUploadResult",
                            .allow = {"NoSuchUpload", "InvalidPart", "ConditionalRequestConflict"},
                            .is_settled = [&] { return has_landed(); }});
    // An upload that is gone may have been completed by a try whose answer was lost.
    return reply.code.empty() || has_landed();
  }

  bool has_landed() {
    Call call = start(*session_.env.clock);
    const S3Reply reply = client_.send(call, {.name = name_,
                                              .headers = {{"range", "bytes=0-0"}},
                                              .limit = 1,
                                              .permission = "s3:GetObject and s3:ListBucket",
                                              .returns_object = true,
                                              .allow = {"NoSuchKey", "InvalidRange"}});
    return reply.http.header(kTokenHeader) == token_;
  }

  void abort() {
    // The caller's clock may be the reason that we are here, and would refuse to wait.
    const Env patient = Env::system([](LogLevel, std::string_view) {});
    Call call(session_, *patient.clock, "abort the upload of " + url_);
    call.hurry(kAbortTimeout);
    try {
      abort_upload(client_, call, name_, id_);
    } catch (const Error& error) {
      session_.env.log.warn("{}; its parts stay until the run is next collected", error.what());
    }
  }

  S3Client& client_;
  Session& session_;
  const std::string& name_;
  const std::string& url_;
  const ByteSource* source_;
  const CopySource* original_;
  std::uint64_t size_;
  std::uint64_t part_size_;
  std::vector<Part> parts_;
  std::string token_;
  std::string id_;
  std::atomic<bool> lost_ = false;
};

using Uploads = std::set<std::pair<std::string, std::string>>;  // names and ids

Uploads list_uploads(S3Client& client, Call& call, const std::string& prefix, bool may_be_denied) {
  S3Request request{.query = {{"uploads", ""}, {"encoding-type", "url"}},
                    .permission = "s3:ListBucketMultipartUploads",
                    .result = "ListMultipartUploadsResult"};
  if (!prefix.empty()) request.query["prefix"] = prefix;
  if (may_be_denied) request.allow = {"AccessDenied"};
  Uploads uploads;
  while (true) {
    const S3Reply reply = client.send(call, request);
    const pugi::xml_node root = reply.xml.document_element();
    const std::size_t known = uploads.size();
    for (const pugi::xml_node upload : root.children("Upload")) {
      uploads.emplace(listed_name(root, upload.child_value("Key")), upload.child_value("UploadId"));
    }
    if (!root.child("IsTruncated").text().as_bool() || uploads.size() == known) return uploads;
    request.query["key-marker"] = listed_name(root, root.child_value("NextKeyMarker"));
    request.query["upload-id-marker"] = root.child_value("NextUploadIdMarker");
    call.renew();
  }
}

}  // namespace

std::uint64_t part_size_for(std::uint64_t total) {
  return std::max(kSmallestPart, round_up(divide_up(total, kMostParts), kMiB));
}

void upload_in_parts(S3Client& client, Session& session, const std::string& name,
                     const std::string& url, const ByteSource& source) {
  Upload(client, session, name, url, &source, nullptr).run();
}

void copy_in_parts(S3Client& client, Session& session, const std::string& name,
                   const std::string& url, const CopySource& source) {
  Upload(client, session, name, url, nullptr, &source).run();
}

void abort_uploads(S3Client& client, Call& call, const std::string& prefix) {
  Uploads uploads = list_uploads(client, call, prefix, false);
  // MinIO takes a prefix for a whole name, but without one it lists everything.
  if (uploads.empty() && !client.is_aws()) uploads = list_uploads(client, call, "", true);
  for (const auto& [name, id] : uploads) {
    if (!name.starts_with(prefix)) continue;
    call.renew();
    abort_upload(client, call, name, id);
  }
}

std::string listed_name(pugi::xml_node listing, std::string_view text) {
  const bool is_encoded = listing.child_value("EncodingType") == std::string_view("url");
  return is_encoded ? form_decode(text) : std::string(text);
}

std::string xml_text(const pugi::xml_document& xml) {
  std::ostringstream text;
  xml.save(text, "", pugi::format_raw);
  return std::move(text).str();
}

}  // namespace stepwell::cloud
