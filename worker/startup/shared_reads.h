#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "storage/stores/store.h"

namespace stepwell {

// Lets the ranks that reach a bucket fetch each byte of a checkpoint once between them. Each file
// is fetched by one rank. The others ask for it in hops of a power of two towards that rank, and
// every rank keeps what has lately passed through it, so none has more than a few peers to serve.
class SharedReads final : public Store {
 public:
  // What it fetches and keeps as a whole.
  static constexpr std::uint64_t kChunk = kMiB;

  // This rank has `position` among the `count` that reach the store, and keeps `capacity` bytes.
  SharedReads(std::shared_ptr<Store> store, int position, int count, std::uint64_t capacity)
      : store_(std::move(store)), position_(position), count_(count), capacity_(capacity) {}

  // The distances to the positions that one may ask.
  [[nodiscard]] static std::vector<int> hops(int position, int count);

  // Before any read: the SharedReads at those distances.
  void connect(std::map<int, std::shared_ptr<Store>> peers) { peers_ = std::move(peers); }

  // Whether this rank has fetched that chunk from the store, for itself or for another.
  [[nodiscard]] bool has_fetched(std::string_view key, std::uint64_t chunk);

  // Frees what it keeps, and keeps no more.
  void stop_keeping();

  [[nodiscard]] std::string url(std::string_view key) const override { return store_->url(key); }
  [[nodiscard]] bool is_local() const override { return false; }
  std::unique_ptr<ByteSource> open(std::string_view key) override;
  std::optional<std::uint64_t> size(std::string_view key) override;
  std::optional<std::string> read(std::string_view key, std::uint64_t limit) override;

  // A restore needs no more.
  Created create(std::string_view /*key*/, std::string_view /*content*/) override { refuse(); }
  void put(std::string_view /*key*/, std::string_view /*content*/) override { refuse(); }
  void write(std::string_view /*key*/, const ByteSource& /*source*/) override { refuse(); }
  std::vector<ListItem> list(std::string_view /*folder*/, const ListOptions& /*how*/) override {
    refuse();
  }
  void remove(const std::vector<std::string>& /*keys*/) override { refuse(); }
  void tidy(std::string_view /*folder*/) override { refuse(); }
  void sync(std::string_view /*folder*/) override { refuse(); }

 private:
  class Source;
  struct File {
    std::mutex mutex;  // held during a fetch, so that whoever wants the same waits for it
    std::unique_ptr<ByteSource> source;
    std::vector<bool> fetched;  // by chunk; empty unless the source is the store's
  };
  using ChunkKey = std::pair<const File*, std::uint64_t>;
  using Chunk = std::shared_ptr<const std::string>;

  [[noreturn]] static void refuse();
  [[nodiscard]] File& file_for(std::string_view key);
  [[nodiscard]] Chunk kept(const File& file, std::uint64_t offset);
  void keep(const File& file, std::uint64_t offset, Bytes chunks);

  // `offset` starts a chunk, and `out` ends with one or with the file.
  void read_chunks(File& file, std::uint64_t offset, MutableBytes out);

  std::shared_ptr<Store> store_;
  int position_;
  int count_;
  std::map<int, std::shared_ptr<Store>> peers_;

  std::mutex mutex_;  // for all below
  std::uint64_t capacity_;
  std::uint64_t kept_bytes_ = 0;
  std::map<std::string, File, std::less<>> files_;
  std::map<ChunkKey, Chunk> chunks_;
  std::deque<ChunkKey> oldest_first_;
};

}  // namespace stepwell
