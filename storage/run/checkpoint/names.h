#pragma once

#include <string>
#include <string_view>

#include "storage/run/checkpoint/manifest.h"

// What files are called inside a checkpoint's folder, and pieces inside a shard.
namespace stepwell {

inline constexpr std::string_view kSingleModelName = "model.safetensors";
inline constexpr std::string_view kIndexName = "model.safetensors.index.json";
inline constexpr std::string_view kTensorTableName = "tables/tensors.json";
inline constexpr std::string_view kDerivedNamePrefix = "__stepwell__";

[[nodiscard]] std::string shard_name(Section section, int number, int count);
[[nodiscard]] std::string frozen_name(Section section, int number, int count, int part);
[[nodiscard]] std::string table_name(std::size_t number);
[[nodiscard]] std::string rank_table_name(int rank, int ranks);

// Deals a checkpoint's files out over `readers`, in the order of the ranks that saved them. So with
// as many readers as those ranks each gets its own, and otherwise those near the part it holds.
[[nodiscard]] int reader_of_rank(int rank, int ranks, int readers);
[[nodiscard]] int reader_of_file(std::string_view path, int readers);

// Whether a piece is stored under its tensor's own name and shape.
[[nodiscard]] bool keeps_its_name(const TensorSpec& spec, const Region& region);

[[nodiscard]] std::string stored_name(const TensorSpec& spec, const Region& region);
[[nodiscard]] Shape stored_shape(const TensorSpec& spec, const Region& region);

}  // namespace stepwell
