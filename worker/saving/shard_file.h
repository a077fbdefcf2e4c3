#pragma once

#include "storage/run/checkpoint/shard.h"
#include "worker/tracked_state.h"

namespace stepwell {

// One of a rank's files, and where in the tracked tensors its bytes come from.
struct ShardFile {
  struct Source {
    Bytes bytes;
    bool allow_nan;
    bool on_gpu;
    bool guarded;

    Source(const Tracked& whole, Bytes part)
        : bytes(part),
          allow_nan(whole.allow_nan),
          on_gpu(whole.view.device.is_gpu()),
          guarded(whole.guarded) {}
  };

  ShardLayout layout;
  std::vector<Source> sources;  // by item

  // The items that have bytes, in the order in which they lie in the file.
  std::vector<std::size_t> order;

  // The part of `order` that lies in these bytes of the file.
  [[nodiscard]] std::span<const std::size_t> items_in(std::uint64_t begin, std::uint64_t end) const;

  // Whether its blocks have these hashes with the tensors as they are now, which must be on the
  // host.
  [[nodiscard]] bool hashes_to(std::span<const Hash> blocks) const;
};

// Gathers the items of one file.
class ShardFileBuilder {
 public:
  void add(const Tracked& tensor, Region region, Bytes bytes);

  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }

  // See `lay_out_shard`.
  [[nodiscard]] ShardFile finish(Section section, int number, int count) &&;

 private:
  std::vector<ShardItem> items_;
  std::vector<ShardFile::Source> sources_;
  std::uint64_t bytes_ = 0;
};

}  // namespace stepwell
