#pragma once

#include <stepwell/reader.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "storage/run/checkpoint/manifest.h"
#include "storage/stores/store.h"

namespace stepwell {

// Verified reads of one checkpoint. It knows nothing of the log, so a file that is missing (after
// the store's `absence_lag`), short or altered is kDamaged, named; whoever holds no pin then asks
// the log whether it was retired. A store's failure passes through as it is. Not thread-safe.
class CheckpointReader {
 public:
  struct ForRank {
    int rank = 0;
    int ranks = 1;
  };

  // Reads the manifest and checks it against its tagged hash. An empty hash trusts the manifest's
  // own checksum, which is for salvaging a run whose log is lost.
  //
  // For one rank of a job, it reads only the rank tables of format 2 that it comes to need. The
  // manifest's `files` then grow as it goes, and its `tensors` have only the per-rank values of
  // rank 0 and of the ranks that this one takes the place of; the others can still be read.
  CheckpointReader(std::shared_ptr<Store> store, const Env& env, const CheckpointId& id,
                   const std::string& manifest_hash, std::optional<ForRank> only = {});
  ~CheckpointReader();

  [[nodiscard]] const Manifest& manifest() const;

  // The bytes of manifest.json, which is not among the manifest's `files`.
  [[nodiscard]] const std::string& manifest_text() const;

  // By name or alias; null if there is none.
  [[nodiscard]] const TensorSpec* find(std::string_view name, std::optional<int> rank = {}) const;

  // Reads and checks only the blocks that hold the targets. Throws kMismatch, before any target is
  // written, for an unknown name or another type or shape. After any other failure the targets
  // may hold anything.
  void read(const std::vector<TensorTarget>& targets);

  // Throws what `read` would before it writes anything.
  void check(const std::vector<TensorTarget>& targets) const;

  // Reads some of a target's bytes into other memory than its own.
  struct Stretch {
    const TensorTarget* target = nullptr;
    std::uint64_t offset = 0;
    MutableBytes into;
  };
  void read_stretches(const std::vector<Stretch>& stretches);

  // The same for stretches of whole tensors' row-major bytes.
  struct ByteTarget {
    std::size_t tensor = 0;  // index into the manifest's `tensors`
    std::uint64_t offset = 0;
    MutableBytes into;
  };
  void read_bytes(const std::vector<ByteTarget>& targets);

  // Checks the size of a file, and every block of it that this reader has not checked yet; for
  // a shard, also that its header agrees with the manifest.
  void verify_file(std::size_t file);

  // The files that fall to one of several readers that verify the checkpoint between them.
  [[nodiscard]] std::vector<std::size_t> files_for(int reader, int readers);

  // Spares `verify_file` a block that another of them has checked.
  void note_checked(std::size_t file, std::size_t block);

  // Checks only that every file exists at its size.
  void check_sizes();

  // A file whose every read is verified, for copying. It may outlive this reader.
  [[nodiscard]] std::unique_ptr<ByteSource> open_file(std::size_t file);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

[[nodiscard]] std::vector<TensorInfo> list_tensors(const Manifest& manifest);

// Writes the model and the side files, in bounded memory; the file that loaders look for comes
// last. Throws kInvalid if one exists, or any model file, unless `overwrite`. It can be interrupted
// through `env`.
void export_checkpoint(CheckpointReader& reader, const std::filesystem::path& folder,
                       bool overwrite, const Env& env = Env::system(),
                       std::optional<std::uint64_t> max_shard_size = {});

}  // namespace stepwell
