#include <algorithm>

#include "base/error.h"
#include "storage/stores/cloud/bucket_store.h"
#include "storage/stores/cloud/cloud_store.h"
#include "storage/stores/cloud/crypto.h"
#include "storage/stores/cloud/s3/multipart.h"
#include "storage/stores/cloud/s3/s3_client.h"

namespace stepwell::cloud {
namespace {

constexpr std::size_t kKeysPerDelete = 1000;

class S3Store final : public BucketStore {
 public:
  S3Store(BucketPath where, std::unique_ptr<Session> shared, const AwsConfig& config)
      : BucketStore(std::move(where), std::move(shared)),
        client_(session(), path().bucket, config) {}

  Created create(std::string_view key, std::string_view content) override {
    Payload body(bytes_of(content));
    S3Request request = put_request(key, body);
    request.headers["if-none-match"] = "*";
    request.allow = {"PreconditionFailed"};
    // Some servers hang up on the loser of a race every time, and never say 412.
    request.is_settled = [&] { return size(key).has_value(); };
    Call call = start("create", key);
    const S3Reply reply = client_.send(call, request);
    return reply.settled || !reply.code.empty() ? Created::kAlreadyExists : Created::kYes;
  }

  void put(std::string_view key, std::string_view content) override {
    Payload body(bytes_of(content));
    put_whole(key, body);
  }

  void write(std::string_view key, const ByteSource& source) override {
    if (source.size() > kSmallestPart) {
      upload_in_parts(client_, session(), name_of(key), url(key), source);
    } else {
      Payload body(source, 0, source.size(), session().windows, *session().env.clock);
      put_whole(key, body);
    }
  }

  bool duplicate(std::string_view from, std::string_view key) override {
    Call call = start("copy an unchanged file to", key);
    const std::string source = fmt::format("/{}/{}", path().bucket, url_encode(name_of(from), "/"));
    const std::optional<ObjectInfo> object = stat(call, name_of(from));
    if (!object) return false;
    // One request copies at the speed of one stream, which is slower than uploading in parts.
    if (object->size > kSmallestPart) {
      copy_in_parts(client_, session(), name_of(key), url(key),
                    {source, object->version, object->size});
      return true;
    }
    const S3Request request{.method = "PUT",
                            .name = name_of(key),
                            .headers = {{"x-amz-copy-source", source}},
                            .permission = "s3:GetObject and s3:PutObject",
                            .result = "CopyObjectResult",
                            .allow = {"NoSuchKey"}};
    return client_.send(call, request).code.empty();
  }

  void remove(const std::vector<std::string>& keys) override {
    for (std::size_t first = 0; first < keys.size(); first += kKeysPerDelete) {
      std::vector<std::string> names;
      for (std::size_t i = first; i < std::min(keys.size(), first + kKeysPerDelete); ++i) {
        names.push_back(name_of(keys[i]));
      }
      Call call = start("remove", keys[first]);
      while (!names.empty()) names = remove_batch(call, names);
    }
  }

  void tidy(std::string_view folder) override {
    const std::string prefix = prefix_of(folder);
    // Uploads anywhere in a bucket are not ours to judge.
    if (prefix.empty()) return;
    Call call = start("clean up unfinished uploads in", folder);
    try {
      abort_uploads(client_, call, prefix);
    } catch (const Error& error) {
      // Leftover parts cost money but harm no run, and many roles lack these permissions.
      if (error.code() != ErrorCode::kDenied) throw;
      if (!has_warned_of_uploads_.exchange(true)) {
        session().env.log.warn("{}, or the bucket a lifecycle rule that aborts them", error.what());
      }
    }
  }

 private:
  S3Request put_request(std::string_view key, Payload& body) const {
    const char* type = key.ends_with(".json") ? "application/json" : "application/octet-stream";
    S3Request request{.method = "PUT",
                      .name = name_of(key),
                      .headers = {{"content-type", type}},
                      .body = &body,
                      .permission = "s3:PutObject"};
    client_.protect(request);
    return request;
  }

  void put_whole(std::string_view key, Payload& body) {
    const S3Request request = put_request(key, body);
    Call call = start("write", key);
    client_.send(call, request);
  }

  // Returns the names to try again.
  std::vector<std::string> remove_batch(Call& call, const std::vector<std::string>& names) {
    pugi::xml_document xml;
    pugi::xml_node root = xml.append_child("Delete");
    root.append_attribute("xmlns") = "http://s3.amazonaws.com/doc/2006-03-01/";
    root.append_child("Quiet").text() = true;
    for (const std::string& name : names) {
      root.append_child("Object").append_child("Key").text() = name.c_str();
    }
    const std::string text = xml_text(xml);
    Payload body(bytes_of(text));
    const S3Reply reply = client_.send(
        call, {.method = "POST",
               .query = {{"delete", ""}},
               .headers = {{"content-md5", base64(md5(text))}, {"content-type", "application/xml"}},
               .body = &body,
               .permission = "s3:DeleteObject",
               .result = "DeleteResult"});

    std::vector<std::string> again;
    std::string cause;
    for (const pugi::xml_node failure : reply.xml.document_element().children("Error")) {
      const std::string name = failure.child_value("Key");
      const std::string code = failure.child_value("Code");
      if (code == "NoSuchKey") continue;
      cause = fmt::format("the server answered {}: {}", call.quote(code),
                          call.quote(failure.child_value("Message")));
      if (!is_transient_s3_code(code) || std::ranges::find(names, name) == names.end()) {
        const bool denied = code == "AccessDenied";
        throw make_error(denied ? ErrorCode::kDenied : ErrorCode::kStorage,
                         "cannot remove {}: {}{}", printable(path().url(name)), cause,
                         denied ? "; the credentials need s3:DeleteObject" : "");
      }
      again.push_back(name);
    }
    if (!again.empty()) call.back_off(reply.http, cause);
    return again;
  }

  // An answer to HEAD has no body, so it cannot tell a missing object from a missing bucket, or a
  // missing permission from an expired token. A read of one byte can.
  std::optional<ObjectInfo> stat(Call& call, const std::string& name) override {
    const auto response = download(call, name, {.headers = {{"range", "bytes=0-0"}}, .limit = 1});
    if (!response) return std::nullopt;
    if (response->status == 416) return ObjectInfo{};
    const auto size = response->status == 206 ? total_size(*response)
                                              : parse_size(response->header("content-length"));
    if (!size) throw call.error(ErrorCode::kStorage, call.describe(*response) + " with no size");
    return ObjectInfo{*size, version_of(*response)};
  }

  std::optional<HttpResponse> download(Call& call, const std::string& name,
                                       const Download& what) override {
    S3Reply reply = client_.send(
        call, {.name = name,
               .headers = what.headers,
               .limit = what.limit,
               .into = what.into,
               .permission = "s3:GetObject, and s3:ListBucket to be told that an object is absent",
               .returns_object = true,
               .allow = {"NoSuchKey", "InvalidRange"}});
    if (reply.code == "NoSuchKey") return std::nullopt;
    return std::move(reply.http);
  }

  [[nodiscard]] std::string version_of(const HttpResponse& response) const override {
    return response.header("etag");
  }

  Page list_page(Call& call, const PageRequest& wanted) override {
    S3Request request{.query = {{"list-type", "2"},
                                {"encoding-type", "url"},
                                {"prefix", wanted.prefix},
                                {"max-keys", std::to_string(wanted.count)}},
                      .permission = "s3:ListBucket",
                      .result = "ListBucketResult"};
    if (!wanted.recursive) request.query["delimiter"] = "/";
    if (!wanted.token.empty()) {
      request.query["continuation-token"] = wanted.token;
    } else if (!wanted.start_after.empty()) {
      request.query["start-after"] = wanted.start_after;
    }
    const S3Reply reply = client_.send(call, request);
    const pugi::xml_node root = reply.xml.document_element();
    Page page;
    for (const pugi::xml_node object : root.children("Contents")) {
      page.items.push_back({listed_name(root, object.child_value("Key")),
                            object.child("Size").text().as_ullong(), false});
    }
    for (const pugi::xml_node folder : root.children("CommonPrefixes")) {
      page.items.push_back({listed_name(root, folder.child_value("Prefix")), 0, true});
    }
    if (root.child("IsTruncated").text().as_bool()) {
      page.next_token = root.child_value("NextContinuationToken");
      if (page.next_token.empty()) {
        throw call.error(ErrorCode::kStorage,
                         "the server cut the list short with no way on; it needs ListObjectsV2");
      }
    }
    return page;
  }

  S3Client client_;
  std::atomic<bool> has_warned_of_uploads_ = false;
};

}  // namespace
}  // namespace stepwell::cloud

namespace stepwell {

std::shared_ptr<Store> open_s3_store(std::string_view path, const Env& env) {
  auto where = cloud::BucketPath::parse("s3", path);
  const auto variables = cloud::Variables::of_process();
  const cloud::AwsConfig config(variables);
  auto session = std::make_unique<cloud::Session>(
      env, variables, variables.expand_home(config.setting("AWS_CA_BUNDLE", "ca_bundle")),
      "AWS_CA_BUNDLE");
  return std::make_shared<cloud::S3Store>(std::move(where), std::move(session), config);
}

}  // namespace stepwell
