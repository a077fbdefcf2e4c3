#pragma once

#include <map>

#include "storage/run/checkpoint/manifest.h"
#include "storage/stores/store.h"

namespace stepwell {

// What a rank tells the writer in format 2, where its pieces and hashes stay with its shards.
struct ShortReport {
  struct WholeTensor {
    std::string file;  // in the folder
    std::uint64_t bytes = 0;
  };

  std::string id;
  Hash table_hash;
  std::map<std::string, std::uint64_t> sizes;  // of its shards and its table, by path in the folder
  std::uint64_t tiled_bytes = 0;               // of all but per-rank values

  // For the Hugging Face index; nothing if it has saved only part of some model tensor.
  std::optional<std::map<std::string, WholeTensor>> model;

  // From rank 0: a report of format 1 with what the manifest itself lists, and the sum that all
  // ranks' `tiled_bytes` must have.
  std::string listed;
  std::uint64_t all_tiled_bytes = 0;
};

// Takes what `write_shards` returned, durably writes the rank's table, and returns its report.
// Rank 0 also writes the tensor table, from the tensors and tilings of `tiled`.
[[nodiscard]] std::string write_tables(Store& store, Manifest part, int rank, int ranks,
                                       const Manifest* tiled);

[[nodiscard]] bool is_short_report(std::string_view report);

// Throws kInvalid.
[[nodiscard]] ShortReport decode_short_report(std::string_view report, int rank);

}  // namespace stepwell
