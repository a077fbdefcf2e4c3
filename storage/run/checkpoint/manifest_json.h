#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "storage/run/checkpoint/manifest.h"

namespace stepwell {

struct EncodedManifest {
  struct Table {
    FileEntry file;
    std::string text;
  };

  std::string text;
  std::vector<Table> tables;  // the text lists them after the manifest's own files
};

// With `rank_tables` it is of format 2, and has no tensors. In format 1, once split tensors have
// more than `table_pieces` pieces between them, those go into tables of about that many each.
// Checks nothing, so that tests can encode faulty manifests.
[[nodiscard]] EncodedManifest encode_manifest(const Manifest& manifest,
                                              std::size_t table_pieces = kMaxListedPieces);

// Gives the verified content of a piece table or the tensor table.
using TableReader = std::function<std::string(const FileEntry&)>;

// The result has passed `check_manifest`. Throws kDamaged or kUnsupported, naming `what`; errors
// from `read_table` pass through.
[[nodiscard]] Manifest decode_manifest(std::string_view text, std::string_view what,
                                       const TableReader& read_table);

// Format 2: the tensors and tilings of a manifest; and one rank's shards and per-rank values, which
// have passed `check_manifest` when they are decoded.
[[nodiscard]] std::string encode_tensor_table(const Manifest& manifest);
[[nodiscard]] std::string encode_rank_table(const Manifest& part);
[[nodiscard]] Manifest decode_rank_table(std::string text, std::string_view what, int rank,
                                         int ranks);

// A rank's report is the id, files, tensors, metadata and metrics that it adds to a manifest.
// Decoding checks only the form, and throws kInvalid.
[[nodiscard]] std::string encode_report(const Manifest& part);
[[nodiscard]] Manifest decode_report(std::string text, std::string_view what);

}  // namespace stepwell
