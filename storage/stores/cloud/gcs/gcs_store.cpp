#include <set>

#include "base/json.h"
#include "base/parallel.h"
#include "base/text.h"
#include "storage/stores/cloud/bucket_store.h"
#include "storage/stores/cloud/cloud_store.h"
#include "storage/stores/cloud/crypto.h"
#include "storage/stores/cloud/gcs/gcs_client.h"
#include "storage/stores/cloud/gcs/resumable.h"

namespace stepwell::cloud {
namespace {

constexpr std::uint64_t kLargestSingleUpload = 4 * kMiB;
constexpr std::uint64_t kRemoveThreads = 8;
constexpr std::string_view kWritePermission =
    "storage.objects.create, and storage.objects.delete to replace an object";

class GcsStore final : public BucketStore {
 public:
  GcsStore(BucketPath where, std::unique_ptr<Session> shared)
      : BucketStore(std::move(where), std::move(shared)), client_(session(), path().bucket) {}

  Created create(std::string_view key, std::string_view content) override {
    Call call = start("create", key);
    return insert(call, name_of(key), content, true) ? Created::kYes : Created::kAlreadyExists;
  }

  void put(std::string_view key, std::string_view content) override {
    Call call = start("write", key);
    insert(call, name_of(key), content, false);
  }

  void write(std::string_view key, const ByteSource& source) override {
    if (source.size() > kLargestSingleUpload) {
      Call call = start("write", key);
      upload_resumably(client_, call, name_of(key), source);
    } else {
      Payload content(source, 0, source.size(), session().windows, *session().env.clock);
      put(key, text_of(content.from(0)));
    }
  }

  // A large object, or one that changes its storage class, takes several requests.
  bool duplicate(std::string_view from, std::string_view key) override {
    Call call = start("copy an unchanged file to", key);
    const std::string rewrite = fmt::format("{}/rewriteTo/b/{}/o/{}", path_of(name_of(from)),
                                            path().bucket, url_encode(name_of(key)));
    std::uint64_t furthest = 0;
    for (std::string query;;) {
      Payload body(bytes_of("{}"));
      const auto response = send_unless_absent(
          call, {.http = {.method = "POST",
                          .url = rewrite + query,
                          .headers = {{"content-type", "application/json"}},
                          .body = &body},
                 .permission = "storage.objects.get and storage.objects.create",
                 .changes_object = true,
                 .is_sound = [](const auto& answer) { return is_json_object(answer.body); }});
      if (!response) return false;
      const Json answer = parse_json(response->body, ErrorCode::kStorage, "the server's answer");
      if (answer.value("done", Json()) == true) return true;
      const Fields fields = json_fields(response->body, ErrorCode::kStorage, "the server's answer");
      const std::uint64_t copied = parse_size(field(fields, "totalBytesRewritten")).value_or(0);
      if (copied > furthest) call.renew();
      furthest = std::max(furthest, copied);
      const Json token = answer.value("rewriteToken", Json());
      if (!token.is_string() || call.time_left() <= Duration::zero()) {
        throw call.error(ErrorCode::kStorage, "the server does not finish the copy");
      }
      query = "?rewriteToken=" + url_encode(token.get<std::string>());
    }
  }

  void remove(const std::vector<std::string>& keys) override {
    run_in_parallel(*session().env.clock, keys.size(), kRemoveThreads,
                    [&](std::uint64_t index, const Clock& clock) {
                      Call call = start("remove", keys[index], &clock);
                      (void)send_unless_absent(
                          call, {.http = {.method = "DELETE", .url = path_of(name_of(keys[index]))},
                                 .permission = "storage.objects.delete",
                                 .changes_object = true});
                    });
  }

  // An unfinished upload is neither listed nor charged for, and expires by itself. Only a bucket
  // with a hierarchical namespace keeps empty folders.
  void tidy(std::string_view folder) override {
    const std::string prefix = prefix_of(folder);
    if (prefix.empty() || leaves_folders_) return;
    Call call = start("remove the empty folders in", folder);
    for (const std::string& name : folders_from(call, prefix)) {
      // Deleting the run's own folder would take along the permissions that were granted on it.
      if (name == path().prefix) continue;
      const HttpResponse response = client_.send(
          call, {.http = {.method = "DELETE", .url = folders_path() + '/' + url_encode(name)},
                 .permission = "storage.folders.delete",
                 .allow = {403, 404, 409}});  // 409: it is not empty
      call.renew();
      if (response.status != 403) continue;
      if (!leaves_folders_.exchange(true)) {
        session().env.log.warn(
            "empty folders stay in {}; the credentials need storage.folders.delete", url(""));
      }
      return;
    }
  }

 private:
  [[nodiscard]] std::string folders_path() const {
    return "/storage/v1/b/" + path().bucket + "/folders";
  }

  // The folder and those below it, deepest first. One page holds far more than a checkpoint has.
  std::set<std::string, std::greater<>> folders_from(Call& call, const std::string& prefix) {
    const HttpResponse response = client_.send(
        call, {.http = {.url = folders_path() + "?prefix=" + url_encode(prefix)},
               .permission = "storage.folders.list",
               // A flat bucket answers 409, and emulators whatever they like.
               .allow = {400, 403, 404, 405, 409, 501},
               .is_sound = [](const auto& answer) { return is_json_object(answer.body); }});
    if (!response.ok()) {
      leaves_folders_ = true;
      return {};
    }
    std::set<std::string, std::greater<>> names{prefix};
    const Json body = parse_json(response.body, ErrorCode::kStorage, "the server's listing");
    for (const Json& item : body.value("items", Json::array())) {
      const auto name = item.find("name");
      if (name != item.end() && name->is_string() && name->get<std::string>().starts_with(prefix)) {
        names.insert(name->get<std::string>());
      }
    }
    return names;
  }

  [[nodiscard]] std::string path_of(const std::string& name) const {
    return client_.objects_path() + '/' + url_encode(name);
  }

  // False if `only_new` and the name is taken. The CRC goes along, so that the server stores
  // nothing damaged: a log entry can never be replaced.
  bool insert(Call& call, const std::string& name, std::string_view content, bool only_new) {
    const std::string crc = crc32c_text(crc32c(bytes_of(content)));
    const std::string boundary = session().env.random_hex(32);
    // A public object is otherwise served from a cache for an hour, and heartbeats change.
    const Json metadata{{"name", name}, {"crc32c", crc}, {"cacheControl", "no-store"}};
    const std::string text = fmt::format(
        "--{0}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n{1}\r\n"
        "--{0}\r\nContent-Type: {2}\r\n\r\n{3}\r\n--{0}--\r\n",
        boundary, metadata.dump(-1, ' ', true),
        name.ends_with(".json") ? "application/json" : "application/octet-stream", content);
    Payload body(bytes_of(text));
    GcsRequest request{
        .http = {.method = "POST",
                 .url = fmt::format("/upload{}?uploadType=multipart&name={}",
                                    client_.objects_path(), url_encode(name)),
                 .headers = {{"content-type", "multipart/related; boundary=" + boundary}},
                 .body = &body},
        .permission = kWritePermission,
        .changes_object = true,
        .is_sound = [](const auto& answer) { return !object_resource(answer).empty(); }};
    if (only_new) {
      request.http.url += "&ifGenerationMatch=0";
      request.permission = "storage.objects.create";
      request.allow = {412};
    }
    const HttpResponse response = client_.send(call, request);
    if (response.status == 412) return false;
    if (field(object_resource(response), "crc32c") != crc) {
      throw call.error(ErrorCode::kStorage,
                       "the stored object's CRC32C differs from what was sent");
    }
    return true;
  }

  // A missing bucket is a 404 too. Only the message tells them apart, and messages can change, so
  // in doubt a listing decides.
  std::optional<HttpResponse> send_unless_absent(Call& call, GcsRequest request) {
    request.allow.push_back(404);
    HttpResponse response = client_.send(call, request);
    if (response.status != 404) return response;
    const std::string message = to_lower(gcs_message(response));
    if (message.starts_with("no such object")) return std::nullopt;
    if (!has_seen_bucket_ || !response.body.empty()) {
      (void)list_page(call, {.prefix = path().prefix, .count = 1});
      has_seen_bucket_ = true;
    }
    return std::nullopt;
  }

  std::optional<ObjectInfo> stat(Call& call, const std::string& name) override {
    const auto response = send_unless_absent(
        call, {.http = {.url = path_of(name) + "?fields=size,generation"},
               .permission = "storage.objects.get",
               .is_sound = [](const auto& answer) { return !object_resource(answer).empty(); }});
    if (!response) return std::nullopt;
    const Fields object = object_resource(*response);
    return ObjectInfo{*parse_size(field(object, "size")), field(object, "generation")};
  }

  std::optional<HttpResponse> download(Call& call, const std::string& name,
                                       const Download& what) override {
    return send_unless_absent(call, {.http = {.url = "/download" + path_of(name) + "?alt=media",
                                              .headers = what.headers,
                                              .limit = what.limit,
                                              .into = what.into},
                                     .permission = "storage.objects.get",
                                     .allow = {416}});
  }

  [[nodiscard]] std::string version_of(const HttpResponse& response) const override {
    return response.header("x-goog-generation");
  }

  static std::optional<Page> parse_page(const HttpResponse& response) {
    if (!Json::accept(response.body)) return std::nullopt;
    const Json body = parse_json(response.body, ErrorCode::kStorage, "the server's listing");
    if (!body.is_object() || body.contains("error")) return std::nullopt;
    try {
      Page page{.next_token = body.value("nextPageToken", "")};
      for (const Json& item : body.value("items", Json::array())) {
        const auto size = parse_size(item.at("size").get<std::string>());
        if (!size) return std::nullopt;
        page.items.push_back({item.at("name").get<std::string>(), *size, false});
      }
      for (const Json& folder : body.value("prefixes", Json::array())) {
        page.items.push_back({folder.get<std::string>(), 0, true});
      }
      return page;
    } catch (const Json::exception&) {
      return std::nullopt;
    }
  }

  Page list_page(Call& call, const PageRequest& wanted) override {
    Fields query{{"prefix", wanted.prefix},
                 {"delimiter", wanted.recursive ? "" : "/"},
                 {"startOffset", wanted.start_after},
                 {"pageToken", wanted.token},
                 {"maxResults", std::to_string(wanted.count)},
                 {"fields", "items(name,size),prefixes,nextPageToken"}};
    std::erase_if(query, [](const auto& entry) { return entry.second.empty(); });
    std::optional<Page> page;
    client_.send(call, {.http = {.url = client_.objects_path() + '?' + encode_query(query)},
                        .permission = "storage.objects.list",
                        .is_sound = [&](const HttpResponse& answer) {
                          page = parse_page(answer);
                          return page.has_value();
                        }});
    return std::move(*page);
  }

  GcsClient client_;
  std::atomic<bool> has_seen_bucket_ = false;
  std::atomic<bool> leaves_folders_ = false;  // it has none, or we may not remove them
};

}  // namespace
}  // namespace stepwell::cloud

namespace stepwell {

std::shared_ptr<Store> open_gcs_store(std::string_view path, const Env& env) {
  auto where = cloud::BucketPath::parse("gs", path);
  auto session =
      std::make_unique<cloud::Session>(env, cloud::Variables::of_process(), "", "SSL_CERT_FILE");
  return std::make_shared<cloud::GcsStore>(std::move(where), std::move(session));
}

}  // namespace stepwell
