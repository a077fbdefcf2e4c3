#pragma once

#include "base/page_buffer.h"
#include "worker/saving/gpu_copier.h"
#include "worker/saving/host_copy.h"
#include "worker/saving/shard_plan.h"

namespace stepwell {

// A rank's share of the state, copied into one reused buffer that holds its files byte for byte.
// A share that is larger than `checkpoint.memory` has no buffer, and streams from the tensors.
// `write` does not touch the TrackedState, and may outlive it.
class Snapshot {
 public:
  enum class Buffer { kOwn, kLent };

  Snapshot(const TrackedState& state, const Duties& duties, int rank, int ranks,
           const RunOptions& options, Logger log, Buffer buffer = Buffer::kOwn);

  // With kLent, each `capture` follows a `lend` of at least `size` bytes, which stay until `write`
  // is done.
  [[nodiscard]] std::uint64_t size() const;
  void lend(MutableBytes buffer) { adopt(std::move(files_), buffer); }

  [[nodiscard]] bool streams() const { return streams_; }

  // Plans for the tensors that are tracked now, and keeps the buffer if it is large enough.
  void retarget(const Duties& duties);

  // Once the tensors have the values that training starts from.
  void note_start();

  // The copies that `capture` leaves to its caller.
  struct Left {
    std::vector<GpuCopy> on_gpu;
    std::vector<HostCopy> guarded;
  };

  // With fewer shards than ranks, they are saved by `writer` and the ranks after it. If it streams,
  // the tensors must not change before `let_go`.
  [[nodiscard]] Left capture(int writer, bool leave_guarded);
  void let_go() noexcept { reader_.close(); }

  // Faults the buffer in, on any thread and beside any other call.
  [[nodiscard]] std::function<void()> warming_up() const;

  // After `write` has failed: the NaN that it met, whatever else went wrong meanwhile.
  [[nodiscard]] const std::optional<Error>& nan() const { return nan_; }

  // Returns this rank's report for the writer.
  [[nodiscard]] std::string write(Store& store, const CheckpointId& id,
                                  const CheckpointExtras& extras, bool last_was_published);

 private:
  // A file's place in the buffer, and the copies on the host that fill it.
  struct Image {
    MutableBytes bytes;
    std::vector<HostCopy> copies{};
    std::vector<HostCopy> guarded_copies{};
    bool all_on_host = true;

    // Its hashes, while the last two saves agree on them. Reading the tensors to compare with these
    // is quicker than copying them, and spares hashing the copy.
    std::vector<Hash> stable_hashes{};
  };

  void plan_files();
  void adopt(std::vector<ShardFile> files, MutableBytes free);
  void refuse_nan(const ShardFile& file, std::uint64_t offset, Bytes block);

  const TrackedState& state_;
  const int rank_;
  const int ranks_;
  const CheckpointOptions options_;
  const Logger log_;
  const bool lent_;
  std::optional<ShardPlan> plan_;
  TensorReader reader_;
  FileWriter writer_;
  FrozenTensors frozen_;
  bool captured_before_ = false;
  bool frozen_changed_ = false;
  bool streams_ = false;
  std::optional<Error> nan_;

  std::size_t slot_ = 0;
  bool tabled_ = false;
  std::optional<Manifest> tiled_;  // on rank 0, for format 2
  std::vector<ShardFile> files_;
  std::map<std::string, FileEntry> last_written_;  // by the hash of the header
  std::shared_ptr<PageBuffer> buffer_ = std::make_shared<PageBuffer>();
  GpuHandle pin_;
  std::vector<Image> images_;  // by file
  std::vector<GpuCopy> gpu_copies_;
};

}  // namespace stepwell
