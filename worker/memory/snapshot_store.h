#pragma once

#include "storage/stores/store.h"
#include "worker/memory/messages.h"

namespace stepwell::memory {

// A snapshot as the files of a checkpoint. Most lie in the ranks' buffers; the rest, such as tables
// and the manifest, are held here. Only reads may be made side by side.
class SnapshotStore final : public Store {
 public:
  using Fetch = std::function<void(int rank, std::uint64_t offset, MutableBytes out)>;

  // For writing: files that lie in `buffer` already are only noted.
  SnapshotStore(Bytes buffer, int rank) : buffer_(buffer), rank_(rank) {}

  SnapshotStore(Extents extents, Settings held, Fetch fetch)
      : extents_(std::move(extents)), held_(std::move(held)), fetch_(std::move(fetch)) {}

  [[nodiscard]] const Extents& extents() const { return extents_; }
  [[nodiscard]] const Settings& held() const { return held_; }

  [[nodiscard]] std::string url(std::string_view key) const override;
  [[nodiscard]] bool is_local() const override { return false; }
  [[nodiscard]] Created create(std::string_view key, std::string_view content) override;
  void put(std::string_view key, std::string_view content) override;
  void write(std::string_view key, const ByteSource& source) override;
  [[nodiscard]] std::optional<std::string> read(std::string_view key, std::uint64_t limit) override;
  [[nodiscard]] std::unique_ptr<ByteSource> open(std::string_view key) override;
  [[nodiscard]] std::optional<std::uint64_t> size(std::string_view key) override;

  // A snapshot is never searched, and goes as a whole.
  [[nodiscard]] std::vector<ListItem> list(std::string_view /*folder*/,
                                           const ListOptions& /*options*/) override {
    return {};
  }
  void remove(const std::vector<std::string>& /*keys*/) override {}
  void tidy(std::string_view /*folder*/) override {}
  void sync(std::string_view /*folder*/) override {}

 private:
  Bytes buffer_;
  int rank_ = 0;
  Extents extents_;
  Settings held_;
  Fetch fetch_;
};

}  // namespace stepwell::memory
