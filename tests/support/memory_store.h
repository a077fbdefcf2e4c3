#pragma once

#include <stepwell/error.h>

#include <map>
#include <mutex>
#include <string>

#include "storage/stores/store.h"

namespace stepwell::test {

// A bucket in memory.
class MemoryStore final : public Store {
 public:
  [[nodiscard]] std::string url(std::string_view key) const override {
    return key.empty() ? "mem://run" : "mem://run/" + std::string(key);
  }
  [[nodiscard]] bool is_local() const override { return false; }

  [[nodiscard]] Created create(std::string_view key, std::string_view content) override {
    const std::lock_guard lock(mutex_);
    const bool made = objects_.emplace(key, std::make_shared<std::string>(content)).second;
    return made ? Created::kYes : Created::kAlreadyExists;
  }

  void put(std::string_view key, std::string_view content) override {
    const std::lock_guard lock(mutex_);
    objects_[std::string(key)] = std::make_shared<std::string>(content);
  }

  void write(std::string_view key, const ByteSource& source) override {
    std::string content(source.size(), '\0');
    source.read_at(0, std::as_writable_bytes(std::span(content)));
    put(key, content);
  }

  [[nodiscard]] std::optional<std::string> read(std::string_view key,
                                                std::uint64_t limit) override {
    const Object object = find(key);
    if (!object) return std::nullopt;
    if (object->size() > limit) throw Error(ErrorCode::kDamaged, url(key) + " is too long");
    return *object;
  }

  [[nodiscard]] std::unique_ptr<ByteSource> open(std::string_view key) override {
    Object object = find(key);
    return object ? std::make_unique<Source>(std::move(object)) : nullptr;
  }

  [[nodiscard]] std::optional<std::uint64_t> size(std::string_view key) override {
    const Object object = find(key);
    return object ? std::optional(object->size()) : std::nullopt;
  }

  [[nodiscard]] std::vector<ListItem> list(std::string_view folder,
                                           const ListOptions& options) override {
    const std::lock_guard lock(mutex_);
    const std::string prefix = folder.empty() ? "" : std::string(folder) + '/';
    std::vector<ListItem> items;
    for (auto object = objects_.upper_bound(prefix + options.start_after);
         object != objects_.end() && object->first.starts_with(prefix); ++object) {
      const std::string rest = object->first.substr(prefix.size());
      const std::string name = options.recursive ? rest : rest.substr(0, rest.find('/'));
      if (name == options.start_after || (!items.empty() && items.back().name == name)) continue;
      if (options.limit > 0 && items.size() == options.limit) break;
      items.push_back({name, name == rest ? object->second->size() : 0, name != rest});
    }
    return items;
  }

  void remove(const std::vector<std::string>& keys) override {
    const std::lock_guard lock(mutex_);
    for (const std::string& key : keys) objects_.erase(key);
  }

  void tidy(std::string_view /*folder*/) override {}
  void sync(std::string_view /*folder*/) override {}

 private:
  using Object = std::shared_ptr<const std::string>;

  class Source final : public ByteSource {
   public:
    explicit Source(Object object) : object_(std::move(object)) {}
    [[nodiscard]] std::uint64_t size() const override { return object_->size(); }
    void read_at(std::uint64_t offset, MutableBytes out) const override {
      MemorySource(bytes_of(*object_)).read_at(offset, out);
    }

   private:
    Object object_;
  };

  Object find(std::string_view key) {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(key);
    return found == objects_.end() ? nullptr : found->second;
  }

  std::mutex mutex_;
  std::map<std::string, Object, std::less<>> objects_;
};

}  // namespace stepwell::test
