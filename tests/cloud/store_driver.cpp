// store_driver LOCATION: answers each JSON line on stdin with a JSON line on stdout, so that the
// Python tests can call one Store. SIGUSR1 interrupts the call in progress.
#include <atomic>
#include <csignal>
#include <iostream>
#include <map>

#include "base/error.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/page_buffer.h"
#include "storage/stores/cloud/s3/sigv4.h"
#include "storage/stores/store.h"

namespace stepwell {
namespace {

std::atomic<bool> interrupted = false;

// Bytes that repeat every 251, which divides no part, range or chunk. It holds only one block.
class Pattern final : public ByteSource {
 public:
  explicit Pattern(std::uint64_t size) : size_(size), block_(kPeriod * 4096) {
    for (std::size_t i = 0; i < kPeriod; ++i) block_[i] = static_cast<std::byte>(i);
    for (std::size_t i = kPeriod; i < block_.size(); i += kPeriod) {
      std::copy_n(block_.data(), kPeriod, block_.data() + i);
    }
  }

  [[nodiscard]] std::uint64_t size() const override { return size_; }

  void read_at(std::uint64_t offset, MutableBytes out) const override {
    for (std::size_t start = offset % kPeriod; !out.empty(); start = 0) {
      const std::size_t count = std::min(out.size(), block_.size() - start);
      std::copy_n(block_.data() + start, count, out.data());
      out = out.subspan(count);
    }
  }

 private:
  static constexpr std::size_t kPeriod = 251;
  std::uint64_t size_;
  std::vector<std::byte> block_;
};

Json sign(const Json& call) {
  const auto text = [&](const char* name) { return call.at(name).get<std::string>(); };
  auto headers = call.at("headers").get<cloud::Fields>();
  const auto query = call.at("query").get<cloud::Fields>();
  const std::string path = url_encode(text("path"), "/");
  cloud::sign_v4({text("method"), path, query, text("hash"), text("region"), "s3",
                  call.at("unix_ms").get<std::int64_t>()},
                 {"", text("key_id"), text("secret"), text("token")}, headers);
  return headers["authorization"];
}

class Driver {
 public:
  explicit Driver(std::string location) : location_(std::move(location)) {}

  Json run(const Json& call) {
    const std::string op = call.at("op");
    if (op == "sign") return sign(call);
    if (!store_) store_ = open_store(location_, env_);
    const std::string key = call.value("key", "");
    const std::string content = call.value("content", "");
    if (op == "create") return store_->create(key, content) == Store::Created::kYes;
    if (op == "read") return or_null(store_->read(key, call.value("limit", kMiB)));
    if (op == "size") return or_null(store_->size(key));
    if (op == "duplicate") return store_->duplicate(call.at("source").get<std::string>(), key);
    if (op == "open") return (opened_[key] = store_->open(key)) != nullptr;
    if (op == "fetch") return fetch(key);
    if (op == "list") return list(key, call);
    if (op == "put") {
      store_->put(key, content);
    } else if (op == "write") {
      write(key, Pattern(call.at("size").get<std::uint64_t>()), call.value("streamed", false));
    } else if (op == "remove") {
      store_->remove(call.at("keys").get<std::vector<std::string>>());
    } else if (op == "tidy") {
      store_->tidy(key);
    } else {
      STEPWELL_CHECK(op == "probe");
      probe_store(*store_, env_);
    }
    return nullptr;
  }

 private:
  template <typename Value>
  static Json or_null(const std::optional<Value>& value) {
    return value ? Json(*value) : Json();
  }

  void write(const std::string& key, const Pattern& pattern, bool streamed) {
    if (streamed) {
      store_->write(key, pattern);
      return;
    }
    const PageBuffer buffer(pattern.size());
    pattern.read_at(0, buffer.bytes());
    store_->write(key, MemorySource(buffer.bytes()));
  }

  // The hash of an object, through the source that an earlier "open" left if there is one.
  Json fetch(const std::string& key) {
    std::unique_ptr<ByteSource> source = std::move(opened_[key]);
    if (!source) source = store_->open(key);
    if (!source) return nullptr;
    const PageBuffer buffer(source->size());
    source->read_at(0, buffer.bytes());
    return hash_bytes(buffer.bytes()).hex();
  }

  Json list(const std::string& folder, const Json& call) {
    const ListOptions options{call.value("recursive", false), call.value("start_after", ""),
                              call.value("limit", std::size_t{0})};
    Json names = Json::array();
    for (const ListItem& item : store_->list(folder, options)) {
      names.push_back(item.name + (item.is_folder ? "/" : ""));
    }
    return names;
  }

  std::string location_;
  Env env_ = Env::system({}, [] { return interrupted.load(); });
  std::shared_ptr<Store> store_;
  std::map<std::string, std::unique_ptr<ByteSource>> opened_;
};

}  // namespace
}  // namespace stepwell

int main(int argc, char** argv) {
  using namespace stepwell;
  STEPWELL_CHECK(argc == 2);
  (void)std::signal(SIGUSR1, [](int) { interrupted = true; });
  Driver driver(argv[1]);
  for (std::string line; std::getline(std::cin, line);) {
    Json answer;
    try {
      answer["value"] = driver.run(Json::parse(line));
    } catch (const Error& error) {
      answer = {{"code", static_cast<int>(error.code())}, {"message", error.what()}};
    }
    interrupted = false;
    std::cout << dump_json(answer) << '\n' << std::flush;
  }
}
