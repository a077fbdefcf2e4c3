#pragma once

#include <functional>
#include <memory>

#include "storage/stores/store.h"

namespace stepwell::test {

// Counts the requests to another store, and lets a test fail them or act between them.
class FaultyStore final : public Store {
 public:
  struct Call {
    std::string_view verb;  // the method's name
    std::string_view key;
    std::string_view content{};  // of `create` and `put`

    [[nodiscard]] bool writes() const {
      return verb == "create" || verb == "put" || verb == "write" || verb == "remove" ||
             verb == "tidy";
    }
  };

  explicit FaultyStore(std::shared_ptr<Store> inner) : inner_(std::move(inner)) {}

  std::function<void(const Call&)> before;
  std::function<void(const Call&)> after_create;       // throwing here loses the reply
  std::function<bool(std::string_view)> looks_absent;  // as in a stale cache
  Duration lag{0};
  Duration lag_of_changes{0};
  std::int64_t requests = 0;

  [[nodiscard]] std::string url(std::string_view key) const override { return inner_->url(key); }
  [[nodiscard]] bool is_local() const override { return inner_->is_local(); }
  [[nodiscard]] Duration absence_lag() const override { return lag; }
  [[nodiscard]] Duration change_lag() const override { return lag_of_changes; }

  [[nodiscard]] Created create(std::string_view key, std::string_view content) override {
    begin({"create", key, content});
    const Created created = inner_->create(key, content);
    if (after_create) after_create({"create", key, content});
    return created;
  }
  void put(std::string_view key, std::string_view content) override {
    begin({"put", key, content});
    inner_->put(key, content);
  }
  void write(std::string_view key, const ByteSource& source) override {
    begin({"write", key});
    inner_->write(key, source);
  }
  [[nodiscard]] std::optional<std::string> read(std::string_view key,
                                                std::uint64_t limit) override {
    return sees({"read", key}) ? inner_->read(key, limit) : std::nullopt;
  }
  [[nodiscard]] std::unique_ptr<ByteSource> open(std::string_view key) override {
    return sees({"open", key}) ? inner_->open(key) : nullptr;
  }
  [[nodiscard]] std::optional<std::uint64_t> size(std::string_view key) override {
    return sees({"size", key}) ? inner_->size(key) : std::nullopt;
  }
  [[nodiscard]] bool touch(std::string_view key) override {
    return sees({"touch", key}) && inner_->touch(key);
  }
  [[nodiscard]] std::vector<ListItem> list(std::string_view folder,
                                           const ListOptions& options) override {
    begin({"list", folder});
    return inner_->list(folder, options);
  }
  void remove(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) begin({"remove", key});
    inner_->remove(keys);
  }
  void tidy(std::string_view folder) override {
    begin({"tidy", folder});
    inner_->tidy(folder);
  }
  void remove_temporaries(std::string_view folder) override { inner_->remove_temporaries(folder); }
  void sync(std::string_view folder) override {
    begin({"sync", folder});
    inner_->sync(folder);
  }

 private:
  void begin(const Call& call) {
    ++requests;
    if (before) before(call);
  }
  bool sees(const Call& call) {
    begin(call);
    return !looks_absent || !looks_absent(call.key);
  }

  std::shared_ptr<Store> inner_;
};

}  // namespace stepwell::test
