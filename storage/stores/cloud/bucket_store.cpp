#include "storage/stores/cloud/bucket_store.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "base/error.h"
#include "base/parallel.h"
#include "base/text.h"

namespace stepwell::cloud {
namespace {

constexpr std::uint64_t kRangeSize = 8 * kMiB;
constexpr std::uint64_t kReadThreads = 8;
constexpr std::size_t kPageItems = 1000;
// Both services allow names of 1,024 bytes; the rest is for a run's own keys.
constexpr std::size_t kLongestPrefix = 800;

// A server sorts the folder "a" as "a/", so after "a.txt". This is the first name, in our order,
// that can still follow `last` in the server's.
std::string_view earliest_after(std::string_view last, bool recursive) {
  if (recursive || last.empty()) return last;
  const auto* cut = std::find_if(last.begin() + 1, last.end(),
                                 [](char c) { return static_cast<unsigned char>(c) <= '/'; });
  return {last.begin(), cut};
}

}  // namespace

BucketPath BucketPath::parse(std::string_view scheme, std::string_view path) {
  BucketPath parsed{std::string(scheme), std::string(path.substr(0, path.find('/'))), ""};
  // A secret key may hold slashes, so look for "id:secret@" beyond the first one.
  if (parsed.bucket.find_first_of(":@") != std::string::npos &&
      path.find('@') != std::string_view::npos) {
    throw make_error(ErrorCode::kInvalid,
                     "a {}:// location cannot hold credentials; put them in the environment",
                     scheme);
  }
  const auto refuse = [&](std::string_view why) {
    return make_error(ErrorCode::kInvalid, "cannot use {}://{}: {}", scheme,
                      printable(path.substr(0, 200)), why);
  };
  if (parsed.bucket.empty() || parsed.bucket.size() > 255 || parsed.bucket.starts_with('.') ||
      url_encode(parsed.bucket) != parsed.bucket) {
    throw refuse(fmt::format(
        "write {}://bucket/prefix, where the bucket has only letters, digits, '.', '-' and '_'",
        scheme));
  }
  for (const auto part : std::views::split(path.substr(parsed.bucket.size()), '/')) {
    const std::string segment(part.begin(), part.end());
    if (segment == "..") throw refuse("a bucket has no '..'; write the prefix out");
    if (!segment.empty() && segment != ".") parsed.prefix += segment + '/';
  }
  const auto is_control = [](unsigned char c) { return c < 0x20 || c == 0x7F; };
  if (!is_utf8(parsed.prefix) || std::ranges::any_of(parsed.prefix, is_control)) {
    throw refuse("the prefix must be UTF-8 without control characters");
  }
  if (parsed.prefix.size() > kLongestPrefix) {
    throw refuse(fmt::format("the prefix is longer than {} bytes", kLongestPrefix));
  }
  return parsed;
}

std::string BucketPath::url(std::string_view name) const {
  std::string text = fmt::format("{}://{}/{}", scheme, bucket, name);
  if (text.ends_with('/')) text.pop_back();
  return text;
}

std::optional<std::uint64_t> total_size(const HttpResponse& response) {
  const std::string range = response.header("content-range");
  return parse_size(range.substr(range.rfind('/') + 1));
}

class BucketStore::Reader final : public ByteSource {
 public:
  Reader(std::shared_ptr<BucketStore> store, std::string_view key, ObjectInfo object)
      : store_(std::move(store)), key_(key), object_(std::move(object)) {}

  [[nodiscard]] std::uint64_t size() const override { return object_.size; }

  [[nodiscard]] std::uint64_t preferred_read_size() const override {
    return kRangeSize * kReadThreads;
  }

  void read_at(std::uint64_t offset, MutableBytes out) const override {
    if (offset > size() || out.size() > size() - offset) {
      throw store_->start("read", key_)
          .error(ErrorCode::kNotFound, fmt::format("it has only {} bytes", size()));
    }
    run_in_parallel(*store_->session().env.clock, divide_up(out.size(), kRangeSize), kReadThreads,
                    [&](std::uint64_t index, const Clock& clock) {
                      const std::uint64_t start = index * kRangeSize;
                      const auto part =
                          out.subspan(start, std::min(kRangeSize, out.size() - start));
                      store_->read_range(key_, object_, offset + start, part, clock);
                    });
  }

 private:
  std::shared_ptr<BucketStore> store_;
  std::string key_;
  ObjectInfo object_;
};

std::string BucketStore::name_of(std::string_view key) const {
  check_key(key);
  return path_.prefix + std::string(key);
}

std::string BucketStore::prefix_of(std::string_view folder) const {
  return folder.empty() ? path_.prefix : name_of(folder) + '/';
}

std::string BucketStore::url(std::string_view key) const {
  return path_.url(path_.prefix + std::string(key));
}

Call BucketStore::start(std::string_view verb, std::string_view key, const Clock* clock) const {
  return {*session_, clock != nullptr ? *clock : *session_->env.clock,
          fmt::format("{} {}", verb, url(key))};
}

std::optional<std::string> BucketStore::read(std::string_view key, std::uint64_t limit) {
  Call call = start("read", key);
  while (true) {
    std::optional<HttpResponse> response = download(call, name_of(key), {.limit = limit});
    if (!response) return std::nullopt;
    if (response->status == 200 && response->too_long) {
      throw call.error(ErrorCode::kDamaged,
                       fmt::format("it is longer than the limit of {}", format_bytes(limit)));
    }
    if (response->status == 200) return std::move(response->body);
    call.back_off(*response, call.describe(*response) + " to a request for the whole object");
  }
}

std::unique_ptr<ByteSource> BucketStore::open(std::string_view key) {
  Call call = start("read", key);
  std::optional<ObjectInfo> object = stat(call, name_of(key));
  if (!object) return nullptr;
  return std::make_unique<Reader>(shared_from_this(), key, std::move(*object));
}

std::optional<std::uint64_t> BucketStore::size(std::string_view key) {
  Call call = start("read", key);
  const std::optional<ObjectInfo> object = stat(call, name_of(key));
  return object ? std::optional(object->size) : std::nullopt;
}

std::optional<std::string> BucketStore::version(std::string_view key) {
  Call call = start("read", key);
  std::optional<ObjectInfo> object = stat(call, name_of(key));
  if (!object || object->version.empty()) return std::nullopt;
  return std::move(object->version);
}

void BucketStore::read_range(std::string_view key, const ObjectInfo& object, std::uint64_t offset,
                             MutableBytes out, const Clock& clock) {
  Call call = start("read", key, &clock);
  const std::string range = fmt::format("{}-{}", offset, offset + out.size() - 1);
  const Download what{.headers = {{"range", "bytes=" + range}}, .into = out};
  while (true) {
    const std::optional<HttpResponse> response = download(call, name_of(key), what);
    if (!response) throw call.error(ErrorCode::kNotFound, "it was removed while being read");
    const std::string version = version_of(*response);
    if (response->status == 416 || total_size(*response).value_or(object.size) != object.size ||
        (!version.empty() && !object.version.empty() && version != object.version)) {
      throw call.error(ErrorCode::kNotFound, "it was replaced while being read");
    }
    const std::string sent = response->header("content-range");
    const bool is_right_range = response->status == 206
                                    ? sent.starts_with(fmt::format("bytes {}/", range))
                                    : response->status == 200 && out.size() == object.size;
    if (is_right_range && response->received == out.size() && !response->too_long) return;
    call.back_off(*response,
                  fmt::format("{} with {} when asked for bytes {}", call.describe(*response),
                              sent.empty() ? "no range" : call.quote(sent), range));
  }
}

std::vector<ListItem> BucketStore::list(std::string_view folder, const ListOptions& options) {
  Call call = start("list", folder);
  PageRequest request{.prefix = prefix_of(folder), .recursive = options.recursive};
  if (!options.start_after.empty()) request.start_after = request.prefix + options.start_after;
  // Two more than the limit nearly always show that nothing earlier is still to come.
  request.count = options.limit == 0 ? kPageItems : std::min(options.limit, kPageItems - 2) + 2;

  std::map<std::string, ListItem> found;
  std::set<std::string> tokens;
  std::string last;
  while (true) {
    Page page = list_page(call, request);
    for (ListItem& item : page.items) {
      if (!item.name.starts_with(request.prefix)) continue;
      item.name.erase(0, request.prefix.size());
      last = std::max(last, item.name);
      if (item.is_folder && item.name.ends_with('/')) item.name.pop_back();
      // Consoles make empty objects that stand for folders.
      if (item.name.ends_with('/') || item.name <= options.start_after) continue;
      found.try_emplace(item.name, item);
    }
    if (options.limit != 0 && found.size() >= options.limit) {
      while (found.size() > options.limit) found.erase(std::prev(found.end()));
      if (found.rbegin()->first <= earliest_after(last, options.recursive)) break;
    }
    if (page.next_token.empty()) break;
    if (!tokens.insert(page.next_token).second) {
      throw call.error(ErrorCode::kStorage, "the server sends the same page again and again");
    }
    request.token = std::move(page.next_token);
    request.count = kPageItems;
    call.renew();
  }
  std::vector<ListItem> items;
  items.reserve(found.size());
  for (auto& entry : found) items.push_back(std::move(entry.second));
  return items;
}

}  // namespace stepwell::cloud
