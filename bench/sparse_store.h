#pragma once

#include <algorithm>
#include <cstring>
#include <map>

#include "storage/stores/store.h"

namespace stepwell {

// A file whose bytes after `head` are zeros, so that a checkpoint of 800 GB takes no memory.
struct SparseFile final : ByteSource {
  SparseFile(std::string head_bytes, std::uint64_t all_bytes)
      : head(std::move(head_bytes)), length(all_bytes) {}

  [[nodiscard]] std::uint64_t size() const override { return length; }
  void read_at(std::uint64_t offset, MutableBytes out) const override {
    std::memset(out.data(), 0, out.size());
    if (offset < head.size()) head.copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
    bytes_read += out.size();
  }

  std::string head;
  std::uint64_t length;
  mutable std::uint64_t bytes_read = 0;
};

// Keeps such files, and counts what is read of them. For one thread.
class SparseStore final : public Store {
 public:
  std::map<std::string, SparseFile, std::less<>> files;

  [[nodiscard]] std::string url(std::string_view key) const override { return std::string(key); }
  [[nodiscard]] bool is_local() const override { return true; }

  Created create(std::string_view key, std::string_view content) override {
    put(key, content);
    return Created::kYes;
  }
  void put(std::string_view key, std::string_view content) override {
    files.insert_or_assign(std::string(key), SparseFile(std::string(content), content.size()));
  }
  void write(std::string_view key, const ByteSource& source) override {
    if (source.data() != nullptr) return put(key, text_of({source.data(), source.size()}));
    files.insert_or_assign(std::string(key), dynamic_cast<const SparseFile&>(source));
  }

  std::unique_ptr<ByteSource> open(std::string_view key) override {
    const auto found = files.find(key);
    return found == files.end() ? nullptr : std::make_unique<Opened>(found->second);
  }
  std::optional<std::string> read(std::string_view key, std::uint64_t limit) override {
    return read_whole(*this, key, limit);
  }
  std::optional<std::uint64_t> size(std::string_view key) override {
    const auto found = files.find(key);
    return found == files.end() ? std::nullopt : std::optional(found->second.length);
  }

  // It holds one folder.
  std::vector<ListItem> list(std::string_view folder, const ListOptions& /*how*/) override {
    std::vector<ListItem> items;
    items.reserve(files.size());
    for (const auto& [key, file] : files)
      items.push_back({key.substr(folder.size() + 1), file.length});
    return items;
  }
  void remove(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) files.erase(key);
  }
  void tidy(std::string_view /*folder*/) override {}
  void sync(std::string_view /*folder*/) override {}

 private:
  struct Opened final : ByteSource {
    explicit Opened(const SparseFile& opened) : file(opened) {}
    [[nodiscard]] std::uint64_t size() const override { return file.length; }
    void read_at(std::uint64_t offset, MutableBytes out) const override {
      file.read_at(offset, out);
    }
    const SparseFile& file;
  };
};

}  // namespace stepwell
