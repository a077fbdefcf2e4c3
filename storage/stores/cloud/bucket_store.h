#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "storage/stores/cloud/call.h"
#include "storage/stores/store.h"

namespace stepwell::cloud {

struct BucketPath {
  std::string scheme;
  std::string bucket;
  std::string prefix;  // empty, or ending in a slash

  // Reads "bucket/prefix". Throws kInvalid.
  [[nodiscard]] static BucketPath parse(std::string_view scheme, std::string_view path);

  // The URL of a whole object name, prefix included.
  [[nodiscard]] std::string url(std::string_view name) const;
};

// The part of a Store that S3 and GCS share. A "name" is an object's key with the prefix.
class BucketStore : public Store, public std::enable_shared_from_this<BucketStore> {
 public:
  [[nodiscard]] std::string url(std::string_view key) const final;
  [[nodiscard]] bool is_local() const final { return false; }
  [[nodiscard]] std::optional<std::string> read(std::string_view key, std::uint64_t limit) final;
  [[nodiscard]] std::unique_ptr<ByteSource> open(std::string_view key) final;
  [[nodiscard]] std::optional<std::uint64_t> size(std::string_view key) final;
  [[nodiscard]] std::optional<std::string> version(std::string_view key) final;
  [[nodiscard]] std::vector<ListItem> list(std::string_view folder,
                                           const ListOptions& options) final;

  // What a bucket shows is durable.
  void sync(std::string_view /*folder*/) final {}

 protected:
  struct ObjectInfo {
    std::uint64_t size = 0;
    std::string version;  // as `version_of` gives it
  };

  struct Download {
    Fields headers{};
    std::uint64_t limit = 0;
    MutableBytes into{};
  };

  struct PageRequest {
    std::string prefix;
    std::string start_after;  // the server may start earlier
    bool recursive = false;
    std::size_t count = 0;
    std::string token;
  };

  struct Page {
    std::vector<ListItem> items;  // whole names; a folder's ends in a slash
    std::string next_token;
  };

  BucketStore(BucketPath path, std::unique_ptr<Session> session)
      : path_(std::move(path)), session_(std::move(session)) {}

  // Nothing if the object is absent.
  [[nodiscard]] virtual std::optional<ObjectInfo> stat(Call& call, const std::string& name) = 0;

  // A success or a 416, or nothing if the object is absent.
  [[nodiscard]] virtual std::optional<HttpResponse> download(Call& call, const std::string& name,
                                                             const Download& what) = 0;

  // What changes when an object is replaced; empty if the server does not say.
  [[nodiscard]] virtual std::string version_of(const HttpResponse& download) const = 0;

  [[nodiscard]] virtual Page list_page(Call& call, const PageRequest& request) = 0;

  [[nodiscard]] const BucketPath& path() const { return path_; }
  [[nodiscard]] Session& session() const { return *session_; }
  [[nodiscard]] std::string name_of(std::string_view key) const;
  [[nodiscard]] std::string prefix_of(std::string_view folder) const;
  [[nodiscard]] Call start(std::string_view verb, std::string_view key,
                           const Clock* clock = nullptr) const;

 private:
  class Reader;

  void read_range(std::string_view key, const ObjectInfo& object, std::uint64_t offset,
                  MutableBytes out, const Clock& clock);

  BucketPath path_;
  std::unique_ptr<Session> session_;
};

// The object's size, from a Content-Range header such as "bytes 0-9/500".
[[nodiscard]] std::optional<std::uint64_t> total_size(const HttpResponse& response);

}  // namespace stepwell::cloud
