#include "tests/checkpoint/saving.h"

#include <cstring>
#include <random>

#include "storage/run/checkpoint/grid.h"
#include "storage/run/checkpoint/short_report.h"
#include "tests/support/small_checkpoint.h"

namespace stepwell::test {

std::vector<DType> all_dtypes() {
  std::vector<DType> all;
  for (int i = 0; i <= static_cast<int>(DType::kF4); ++i) all.push_back(static_cast<DType>(i));
  return all;
}

std::string random_bytes(std::size_t size, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::string bytes(round_up(size, 8), '\0');
  for (std::size_t at = 0; at < size; at += 8) {
    const std::uint64_t word = random();
    std::memcpy(&bytes[at], &word, 8);
  }
  bytes.resize(size);
  return bytes;
}

Part whole(const TensorSpec& spec, std::string bytes) {
  return {spec, Box{Shape(spec.shape.size()), spec.shape}, std::move(bytes)};
}

std::vector<std::int64_t> elements_of(const Shape& shape, const Region& region) {
  std::vector<std::int64_t> elements;
  if (const auto* flat = std::get_if<FlatRange>(&region)) {
    for (std::int64_t i = 0; i < flat->count; ++i) elements.push_back(flat->begin + i);
    return elements;
  }
  const Box& box = std::get<Box>(region);
  elements = {0};
  for (std::size_t d = 0; d < shape.size(); ++d) {
    std::vector<std::int64_t> longer;
    for (const std::int64_t outer : elements) {
      for (std::int64_t i = 0; i < box.extent[d]; ++i) {
        longer.push_back(outer * shape[d] + box.start[d] + i);
      }
    }
    elements = std::move(longer);
  }
  return elements;
}

Part cut(const TensorSpec& spec, const std::string& all, const Region& region) {
  const auto bits = static_cast<std::size_t>(dtype_bits(spec.dtype));
  const std::vector<std::int64_t> elements = elements_of(spec.shape, region);
  std::string bytes(divide_up(elements.size() * bits, 8), '\0');
  for (std::size_t i = 0; i < elements.size(); ++i) {
    std::size_t from = static_cast<std::size_t>(elements[i]) * bits;
    if (bits % 8 == 0) {
      std::memcpy(&bytes[i * bits / 8], &all[from / 8], bits / 8);
      continue;
    }
    for (std::size_t to = i * bits; to < (i + 1) * bits; ++to, ++from) {
      const int bit = (all[from / 8] >> (from % 8)) & 1;
      bytes[to / 8] = static_cast<char>(bytes[to / 8] | (bit << (to % 8)));
    }
  }
  return {spec, region, bytes};
}

SealRequest write_ranks(Store& store, const CheckpointId& id,
                        const std::vector<std::vector<Part>>& ranks,
                        const CheckpointExtras& extras) {
  SealRequest request{"run-id", id};
  const int count = static_cast<int>(ranks.size());
  for (int rank = 0; rank < count; ++rank) {
    std::vector<ShardLayout> layouts;
    std::vector<std::string> files;
    for (const Section section : {Section::kModel, Section::kState}) {
      std::vector<ShardItem> items;
      std::vector<const std::string*> contents;
      for (const Part& part : ranks[rank]) {
        if (part.spec.section != section) continue;
        items.push_back({part.spec, part.region});
        contents.push_back(&part.bytes);
      }
      const ShardLayout& layout =
          layouts.emplace_back(lay_out_shard(section, rank + 1, count, items));
      std::string& file = files.emplace_back(layout.header);
      file.resize(layout.size);
      for (std::size_t i = 0; i < items.size(); ++i) {
        file.replace(layout.offsets[i], contents[i]->size(), *contents[i]);
      }
    }
    request.reports.push_back(
        write_files(store, id, layouts, files, rank == 0 ? extras : CheckpointExtras{}));
  }
  return request;
}

SealRequest with_tables(Store& store, SealRequest request,
                        const std::function<void(Manifest&)>& spoil) {
  Manifest tiled{.ranks = static_cast<int>(request.reports.size())};
  std::map<std::string, std::pair<TensorSpec, std::vector<SavedRegion>>> tensors;
  for (int rank = 0; rank < tiled.ranks; ++rank) {
    for (const TensorEntry& tensor : decode_report(request.reports[rank], "it").tensors) {
      if (tensor.spec.per_rank) continue;
      auto& [spec, pieces] = tensors[tensor.spec.name];
      spec = tensor.spec;
      if (element_count(spec.shape) > 0) pieces.push_back({tensor.pieces[0].region, rank});
    }
  }
  for (const auto& [name, tensor] : tensors) {
    tiled.tensors.push_back({tensor.first, {}, tiled.tilings.size()});
    tiled.tilings.push_back(make_tiling(tensor.second));
  }
  if (spoil) spoil(tiled);
  for (int rank = 0; rank < tiled.ranks; ++rank) {
    request.reports[rank] = write_tables(store, decode_report(request.reports[rank], "it"), rank,
                                         tiled.ranks, rank == 0 ? &tiled : nullptr);
  }
  return request;
}

}  // namespace stepwell::test
