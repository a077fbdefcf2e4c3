#pragma once

#include <string>
#include <vector>

#include "storage/run/checkpoint/seal.h"
#include "storage/run/checkpoint/shard.h"

// Saves checkpoints the way a job's ranks do, from one thread.
namespace stepwell::test {

struct Part {
  TensorSpec spec;
  Region region;
  std::string bytes;
};

[[nodiscard]] std::vector<DType> all_dtypes();
[[nodiscard]] std::string random_bytes(std::size_t size, std::uint64_t seed);
[[nodiscard]] Part whole(const TensorSpec& spec, std::string bytes);

// The row-major numbers of a region's elements, counted one by one.
[[nodiscard]] std::vector<std::int64_t> elements_of(const Shape& shape, const Region& region);

// A region of a tensor whose bytes are `all`, taken element by element.
[[nodiscard]] Part cut(const TensorSpec& spec, const std::string& all, const Region& region);

// Writes a model file and a state file for each rank, and returns what there is to seal.
[[nodiscard]] SealRequest write_ranks(Store& store, const CheckpointId& id,
                                      const std::vector<std::vector<Part>>& ranks,
                                      const CheckpointExtras& extras = {});

// The same shards with the tables of format 2. `spoil` may change what the tensor table says.
[[nodiscard]] SealRequest with_tables(Store& store, SealRequest request,
                                      const std::function<void(Manifest&)>& spoil = {});

}  // namespace stepwell::test
