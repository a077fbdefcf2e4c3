#pragma once

#include "storage/run/checkpoint/checkpoint_reader.h"
#include "worker/startup/store_access.h"

namespace stepwell {

// The ranks' reading of one checkpoint. Where they share their reads, they go through it in passes
// together, so that what one has fetched is still kept when another asks for it. All ranks make one
// of these, and end with `withdraw`.
class SharedRestore {
 public:
  // How much a rank of a job with `ranks` should keep for the others, and for its own next reads.
  [[nodiscard]] static std::uint64_t bytes_to_keep(int ranks);

  SharedRestore(RankLink& link, StoreAccess access)
      : link_(link),
        access_(std::move(access)),
        in_passes_(access_.shares_reads && link.size() > 1) {}

  // For the CheckpointReader.
  [[nodiscard]] const std::shared_ptr<Store>& store() const { return access_.store; }

  void read(CheckpointReader& reader, const std::vector<TensorTarget>& targets, GpuStream stream);

  // After `read`: checks what is left of this rank's files, so that the ranks verify all of them.
  void verify(CheckpointReader& reader) const;

  // Sits out the passes that are left, as after finding damage.
  void withdraw();

 private:
  // False once no rank has more to read.
  bool end_pass(bool more);

  RankLink& link_;
  StoreAccess access_;
  bool in_passes_;
};

}  // namespace stepwell
