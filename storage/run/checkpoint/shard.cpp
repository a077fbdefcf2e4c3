#include "storage/run/checkpoint/shard.h"

#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/checkpoint/names.h"
#include "storage/run/checkpoint/safetensors.h"

namespace stepwell {
namespace {

void check_item(Section section, const ShardItem& item) {
  check_tensor_name(item.spec.name);
  for (const std::string& alias : item.spec.aliases) check_tensor_name(alias);
  check_region(item.spec, item.region);
  if (section == Section::kState && item.spec.section == Section::kModel) {
    throw make_error(ErrorCode::kInvalid, "{} is part of the model and cannot go in a state file",
                     describe_tensor(item.spec));
  }
}

// As safetensors' own save_model does it: the alias is the key, and the stored name its value.
void record_aliases(const TensorSpec& spec, Settings& metadata) {
  for (const std::string& alias : spec.aliases) {
    metadata[alias == "format" ? fmt::format("{}/format", kDerivedNamePrefix) : alias] = spec.name;
  }
}

void check_extras(const CheckpointExtras& extras) {
  const auto check_keys = [](const auto& values, std::string_view kind) {
    for (const auto& [key, value] : values) {
      if (is_utf8(key)) continue;
      throw make_error(ErrorCode::kInvalid, "the {} '{}' is not UTF-8; rename it", kind,
                       printable(key));
    }
  };
  check_keys(extras.metadata, "metadata key");
  check_keys(extras.metrics, "metric");
  for (const auto& [name, content] : extras.side_files) check_side_file_name(name);
}

// A path enters `begun` before its write starts, since a failed write may leave something.
Manifest write_and_report(Store& store, FileWriter& writer, const CheckpointId& id,
                          const std::vector<ShardImage>& images, const CheckpointExtras& extras,
                          std::vector<std::string>& begun) {
  Manifest part{.id = id, .metadata = extras.metadata, .metrics = extras.metrics};
  const auto write = [&](const std::string& name, FileEntry::Role role, const auto&... content) {
    begun.push_back(id.folder() + "/" + name);
    part.files.push_back(writer.write(store, begun.back(), role, content...));
  };
  for (const auto& [layout, content, inspect, known] : images) {
    STEPWELL_CHECK(content->size() == layout->size);
    for (std::size_t i = 0; i < layout->items.size(); ++i) {
      const ShardItem& item = layout->items[i];
      part.tensors.push_back({item.spec, {{item.region, part.files.size(), layout->offsets[i]}}});
    }
    const bool model = layout->section == Section::kModel;
    write(layout->path_in_folder, model ? FileEntry::Role::kModel : FileEntry::Role::kState,
          *content, inspect, known);
  }
  for (const auto& [name, content] : extras.side_files) {
    write(name, FileEntry::Role::kSide, MemorySource(bytes_of(content)));
  }
  return part;
}

}  // namespace

ShardLayout lay_out_shard(Section section, int number, int count, std::vector<ShardItem> items) {
  STEPWELL_CHECK(number >= 1 && number <= count);
  for (const ShardItem& item : items) check_item(section, item);
  std::vector<std::size_t> order(items.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return dtype_bits(items[a].spec.dtype) > dtype_bits(items[b].spec.dtype);
  });

  ShardLayout layout{.section = section, .offsets = std::vector<std::uint64_t>(items.size())};
  SafetensorsHeader header{.metadata = {{"format", "pt"}}};
  std::unordered_set<std::string> names;
  bool all_whole = true;
  for (const std::size_t i : order) {
    const auto& [spec, region] = items[i];
    const std::uint64_t size = region_bytes(spec, region);
    layout.offsets[i] = layout.size;
    std::string name = stored_name(spec, region);
    if (!names.insert(name).second) {
      if (size == 0) continue;  // several ranks' empty parts
      throw make_error(ErrorCode::kInvalid, "one shard holds the same part of {} twice",
                       describe_tensor(spec));
    }
    if (keeps_its_name(spec, region)) record_aliases(spec, header.metadata);
    all_whole = all_whole && keeps_its_name(spec, region);
    header.tensors.push_back(
        {std::move(name), spec.dtype, stored_shape(spec, region), layout.size, layout.size + size});
    layout.size += size;
  }

  layout.header = encode_safetensors_header(header);
  for (std::uint64_t& offset : layout.offsets) offset += layout.header.size();
  layout.size += layout.header.size();
  // Loaders take a model.safetensors for the whole model, so a file of parts is never called that.
  layout.path_in_folder = section == Section::kModel && count == 1 && all_whole
                              ? std::string(kSingleModelName)
                              : shard_name(section, number, count);
  layout.items = std::move(items);
  return layout;
}

Manifest write_shards(Store& store, FileWriter& writer, const CheckpointId& id,
                      const std::vector<ShardImage>& images, const CheckpointExtras& extras) {
  check_extras(extras);
  std::vector<std::string> begun;
  std::optional<Error> failure;
  try {
    return write_and_report(store, writer, id, images, extras, begun);
  } catch (const std::exception&) {
    failure = current_error();
  }
  try {
    store.remove(begun);
  } catch (const Error&) {
    throw make_error(failure->code(), "{} (what was written stays until the next collection)",
                     failure->what());
  }
  throw Error(*failure);
}

}  // namespace stepwell
