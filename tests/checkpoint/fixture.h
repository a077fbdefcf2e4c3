#pragma once

#include <atomic>
#include <fstream>
#include <functional>

#include "storage/run/checkpoint/checkpoint_reader.h"
#include "tests/checkpoint/saving.h"
#include "tests/support/helpers.h"

namespace stepwell::test {

// Time passes only in sleeps.
class SkippingClock final : public Clock {
 public:
  [[nodiscard]] Instant now() const override { return Instant(Duration(nanoseconds_.load())); }
  [[nodiscard]] std::int64_t unix_ms() const override { return 0; }
  void sleep(Duration duration) const override { nanoseconds_ += duration.count(); }

 private:
  mutable std::atomic<std::int64_t> nanoseconds_ = 0;
};

// A real store whose reads are recorded, and whose answers a test can spoil.
class WatchedStore final : public Store {
 public:
  struct Read {
    std::string key;
    std::uint64_t offset;
    MutableBytes into;
  };

  explicit WatchedStore(std::shared_ptr<Store> inner) : inner_(std::move(inner)) {}

  [[nodiscard]] std::string url(std::string_view key) const override { return inner_->url(key); }
  [[nodiscard]] bool is_local() const override { return true; }
  [[nodiscard]] Duration absence_lag() const override { return lag; }
  [[nodiscard]] Created create(std::string_view key, std::string_view content) override {
    return inner_->create(key, content);
  }
  void put(std::string_view key, std::string_view content) override { inner_->put(key, content); }
  void write(std::string_view key, const ByteSource& source) override {
    inner_->write(key, source);
    on_call("write", key);
  }
  [[nodiscard]] std::optional<std::string> read(std::string_view key,
                                                std::uint64_t limit) override {
    return looks_absent(key) ? std::nullopt : inner_->read(key, limit);
  }
  [[nodiscard]] std::unique_ptr<ByteSource> open(std::string_view key) override {
    auto source = looks_absent(key) ? nullptr : inner_->open(key);
    return source ? std::make_unique<Source>(*this, key, std::move(source)) : nullptr;
  }
  [[nodiscard]] std::optional<std::uint64_t> size(std::string_view key) override {
    return looks_absent(key) ? std::nullopt : inner_->size(key);
  }
  [[nodiscard]] std::vector<ListItem> list(std::string_view folder,
                                           const ListOptions& options) override {
    return looks_absent(folder) ? std::vector<ListItem>() : inner_->list(folder, options);
  }
  void remove(const std::vector<std::string>& keys) override { inner_->remove(keys); }
  void tidy(std::string_view folder) override { inner_->tidy(folder); }
  void sync(std::string_view folder) override {
    on_call("sync", folder);
    inner_->sync(folder);
  }

  Duration lag{0};
  std::uint64_t window = kMiB;
  std::function<bool(std::string_view)> looks_absent = [](std::string_view) { return false; };
  std::function<void(std::string_view call, std::string_view key)> on_call = [](auto, auto) {};
  std::vector<Read> reads;

 private:
  class Source final : public ByteSource {
   public:
    Source(WatchedStore& store, std::string_view key, std::unique_ptr<ByteSource> inner)
        : store_(store), key_(key), inner_(std::move(inner)) {}
    [[nodiscard]] std::uint64_t size() const override { return inner_->size(); }
    [[nodiscard]] std::uint64_t preferred_read_size() const override { return store_.window; }
    void read_at(std::uint64_t offset, MutableBytes out) const override {
      store_.on_call("read", key_);
      store_.reads.push_back({key_, offset, out});
      inner_->read_at(offset, out);
    }

   private:
    WatchedStore& store_;
    std::string key_;
    std::unique_ptr<ByteSource> inner_;
  };

  std::shared_ptr<Store> inner_;
};

class CheckpointFixture : public testing::Test {
 protected:
  entry::Publish save(const std::vector<std::vector<Part>>& ranks,
                      const CheckpointExtras& extras = {}) {
    return seal_checkpoint(*store, env, write_ranks(*store, next_id(), ranks, extras));
  }

  CheckpointId next_id() { return {++step_, "7f3a9c1e", 1}; }

  CheckpointReader open(const entry::Publish& published) {
    return {store, env, published.id, published.manifest_hash};
  }

  static std::string read_box(CheckpointReader& reader, const TensorSpec& spec, const Box& box) {
    std::string bytes(byte_size(spec.dtype, box.extent), '?');
    const auto rank = spec.per_rank ? std::optional(spec.per_rank->rank) : std::nullopt;
    reader.read({{spec.name, {bytes.data(), spec.dtype, box.extent}, box.start, rank}});
    return bytes;
  }

  static std::string read_all(CheckpointReader& reader, const TensorSpec& spec) {
    return read_box(reader, spec, {{}, spec.shape});
  }

  static void verify_all(CheckpointReader& reader) {
    for (std::size_t i = 0; i < reader.manifest().files.size(); ++i) reader.verify_file(i);
  }

  void flip_bit(const std::string& key, std::uint64_t offset) {
    std::fstream file(store->url(key), std::ios::in | std::ios::out | std::ios::binary);
    const auto at = static_cast<std::streamoff>(offset);
    const int byte = file.seekg(at).get();
    ASSERT_TRUE(file.seekp(at).put(static_cast<char>(byte ^ 1)).flush());
  }

  std::vector<std::string> files_in(const std::string& key) {
    std::vector<std::string> names;
    for (const ListItem& item : store->list(key, {.recursive = true})) names.push_back(item.name);
    return names;
  }

  TempFolder folder;
  Env env{std::make_shared<SkippingClock>(), Env::system().random,
          Logger([](LogLevel, std::string_view) {})};
  std::shared_ptr<WatchedStore> store =
      std::make_shared<WatchedStore>(open_store(folder.path().string(), env));

 private:
  std::int64_t step_ = 0;
};

}  // namespace stepwell::test
