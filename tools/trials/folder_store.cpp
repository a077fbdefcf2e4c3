#include "tools/trials/folder_store.h"

namespace stepwell {
namespace {

class FolderStore final : public Store {
 public:
  FolderStore(std::shared_ptr<Store> root, std::string folder, Syncing syncing)
      : root_(std::move(root)), folder_(std::move(folder)), syncing_(syncing) {}

  [[nodiscard]] std::string url(std::string_view key) const override {
    return root_->url(full(key));
  }
  [[nodiscard]] bool is_local() const override { return root_->is_local(); }
  [[nodiscard]] Duration absence_lag() const override { return root_->absence_lag(); }
  [[nodiscard]] Duration change_lag() const override { return root_->change_lag(); }

  Created create(std::string_view key, std::string_view content) override {
    return root_->create(full(key), content);
  }
  void put(std::string_view key, std::string_view content) override {
    root_->put(full(key), content);
  }
  void write(std::string_view key, const ByteSource& source) override {
    root_->write(full(key), source);
  }
  bool touch(std::string_view key) override { return root_->touch(full(key)); }
  std::optional<std::string> read(std::string_view key, std::uint64_t limit) override {
    return root_->read(full(key), limit);
  }
  std::unique_ptr<ByteSource> open(std::string_view key) override { return root_->open(full(key)); }
  std::optional<std::uint64_t> size(std::string_view key) override {
    return root_->size(full(key));
  }
  std::vector<ListItem> list(std::string_view folder, const ListOptions& options) override {
    return root_->list(full(folder), options);
  }

  void remove(const std::vector<std::string>& keys) override {
    std::vector<std::string> all;
    all.reserve(keys.size());
    for (const std::string& key : keys) all.push_back(full(key));
    root_->remove(all);
  }

  void tidy(std::string_view folder) override { root_->tidy(full(folder)); }
  void remove_temporaries(std::string_view folder) override {
    root_->remove_temporaries(full(folder));
  }
  void sync(std::string_view folder) override {
    if (syncing_ == Syncing::kYes) root_->sync(full(folder));
  }

 private:
  [[nodiscard]] std::string full(std::string_view key) const {
    return folder_ + (folder_.empty() || key.empty() ? "" : "/") + std::string(key);
  }

  std::shared_ptr<Store> root_;
  std::string folder_;
  Syncing syncing_;
};

}  // namespace

std::shared_ptr<Store> folder_store(std::shared_ptr<Store> root, std::string folder,
                                    Syncing syncing) {
  return std::make_shared<FolderStore>(std::move(root), std::move(folder), syncing);
}

}  // namespace stepwell
