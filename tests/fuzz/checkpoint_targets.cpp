#include <algorithm>

#include "base/error.h"
#include "storage/run/checkpoint/checkpoint_reader.h"
#include "storage/run/checkpoint/grid.h"
#include "storage/run/checkpoint/manifest_json.h"
#include "storage/run/checkpoint/names.h"
#include "storage/run/checkpoint/safetensors.h"
#include "storage/run/checkpoint/short_report.h"
#include "storage/run/checksummed_json.h"
#include "tests/fuzz/targets.h"
#include "tests/support/memory_store.h"

namespace stepwell::fuzz {
namespace {

constexpr std::uint64_t kLargestFile = 64 * kKiB;
constexpr std::size_t kLengthBytes = 8;

// Gives a manifest that was accepted the files that it asks for. Every tensor must then be read in
// full, and without an error.
void read_back(Manifest manifest) {
  const auto store = std::make_shared<test::MemoryStore>();
  for (FileEntry& file : manifest.files) {
    if (file.size > kLargestFile) return;
    const std::string content(file.size, 'x');
    for (std::size_t block = 0; block < file.blocks.size(); ++block) {
      file.blocks[block] =
          hash_text(std::string_view(content).substr(block * file.block_size, file.block_size));
    }
    store->put(file.path, content);
  }
  store->put(manifest.id.folder() + "/manifest.json", encode_manifest(manifest).text);
  CheckpointReader reader(store, quiet_env(), manifest.id, "");
  for (const TensorEntry& tensor : manifest.tensors) {
    const TensorSpec& spec = tensor.spec;
    std::vector<char> bytes(byte_size(spec.dtype, spec.shape));
    const auto rank = spec.per_rank ? std::optional(spec.per_rank->rank) : std::nullopt;
    reader.read({{spec.name, {bytes.data(), spec.dtype, spec.shape}, {}, rank}});
    STEPWELL_CHECK(std::ranges::all_of(bytes, [](char byte) { return byte == 'x'; }));
  }
}

// Format 2. Whatever tilings were accepted, their pieces lie inside their tensors and their ranks.
void search_tilings(const Manifest& manifest) {
  for (const auto& [spec, pieces, tiling] : manifest.tensors) {
    if (byte_size(spec.dtype, spec.shape) > kLargestFile) continue;
    std::int64_t elements = 0;
    for (const auto& [region, rank] : find_pieces(spec.shape, manifest.tilings[*tiling],
                                                  {Shape(spec.shape.size()), spec.shape})) {
      STEPWELL_CHECK(rank >= 0 && rank < manifest.ranks);
      check_region({spec.name, DType::kU8, spec.shape}, region);
      elements += element_count(stored_shape(spec, region));
    }
    STEPWELL_CHECK(elements == element_count(spec.shape));
  }
}

Manifest sample_manifest() {
  Manifest manifest{"1234", {12, "0123abcd", 1}, 2};
  const std::string content(200, 'x');
  const auto add = [&](const char* name, FileEntry::Role role) {
    manifest.files.push_back(hash_file(manifest.id.folder() + name, role, bytes_of(content)));
  };
  add("/model.safetensors", FileEntry::Role::kModel);
  add("/state/a.safetensors", FileEntry::Role::kState);
  add("/config.json", FileEntry::Role::kSide);
  manifest.tensors = {
      {{"boxes", DType::kF32, {2, 4}, Section::kModel, {"tied"}},
       {{Box{{0, 0}, {2, 1}}, 0, 64}, {Box{{0, 1}, {2, 3}}, 0, 72}}},
      {{"packed", DType::kF4, {3, 4}}, {{FlatRange{0, 2}, 0, 100}, {FlatRange{2, 10}, 0, 110}}},
      {{"rng", DType::kU64, {}, Section::kState, {}, PerRank{1}}, {{Box{}, 1, 64}}}};
  manifest.metadata = {{"text", "hello"}, {"bytes", "\xff"}};
  manifest.metrics = {{"loss", 0.5}};
  return manifest;
}

std::string without_checksum(std::string_view text) {
  take_until(',', text);
  return '{' + std::string(text.substr(0, text.rfind('}') + 1));
}

bool try_file(std::string_view file) {
  SafetensorsHeader header;
  if (!accepts([&] { header = read_safetensors_header(MemorySource(bytes_of(file)), "it"); })) {
    return false;
  }
  std::uint64_t size = header.size;
  for (const auto& tensor : header.tensors) size += byte_size(tensor.dtype, tensor.shape);
  STEPWELL_CHECK(size == file.size());
  return true;
}

}  // namespace

// A manifest with no checksum, and after a zero byte its table. Or a rank's report or table.
bool try_manifest(std::string_view input) {
  const bool is_report = accepts([&] { (void)decode_report(std::string(input), "it"); }) ||
                         accepts([&] { (void)decode_short_report(input, 1); }) ||
                         accepts([&] { (void)decode_rank_table(std::string(input), "it", 1, 2); });
  std::string text(take_until('\0', input));
  if (text.starts_with('{') && text.ends_with('}')) text = add_checksum(text);
  Manifest manifest;
  const auto table = [&](const FileEntry& /*file*/) { return std::string(input); };
  if (!accepts([&] { manifest = decode_manifest(text, "it", table); })) return is_report;
  manifest.rank_tables.empty() ? read_back(std::move(manifest)) : search_tilings(manifest);
  return true;
}

Seeds manifest_seeds() {
  const Manifest manifest = sample_manifest();
  const EncodedManifest with_table = encode_manifest(manifest, 3);
  Manifest tabled{manifest.run_id, manifest.id, 2};
  tabled.files = {hash_file(fmt::format("{}/{}", manifest.id.folder(), kTensorTableName),
                            FileEntry::Role::kTable, {})};
  tabled.rank_tables.resize(2);
  tabled.tilings = {{{Box{{0, 0}, {1, 2}}, 1, {{0, 2, 1, -1}, {1, 2, 2, 0}}}},
                    {{FlatRange{0, 4}, 0, {{0, 2, 4, 1}}}, {FlatRange{8, 4}, 1}}};
  tabled.tensors = {{manifest.tensors[0].spec, {}, 0}, {manifest.tensors[1].spec, {}, 1}};
  const Manifest of_rank{.id = manifest.id,
                         .files = {manifest.files[0], manifest.files[1]},
                         .tensors = {manifest.tensors[2]}};
  test::MemoryStore store;
  return {without_checksum(encode_manifest(tabled).text) + '\0' + encode_tensor_table(tabled),
          encode_rank_table(of_rank),
          write_tables(store, of_rank, 1, 2, nullptr),
          without_checksum(encode_manifest(manifest).text) + '\0',
          without_checksum(with_table.text) + '\0' + with_table.tables.at(0).text,
          encode_report(manifest)};
}

// A whole file. Or its JSON, a zero byte and its data, for which the length is filled in.
bool try_shard_header(std::string_view input) {
  if (try_file(input)) return true;
  const std::string_view json = take_until('\0', input);
  const std::uint64_t length = json.size();
  return try_file(
      fmt::format("{}{}{}", text_of(std::as_bytes(std::span(&length, 1))), json, input));
}

Seeds shard_header_seeds() {
  const std::string header = encode_safetensors_header({{{"w", DType::kBF16, {2, 3}, 0, 12},
                                                         {"empty", DType::kF32, {0}, 12, 12},
                                                         {"packed", DType::kF4, {8}, 12, 16}},
                                                        {{"format", "pt"}}});
  const std::string data(16, 'x');
  return {header + data, header.substr(kLengthBytes) + '\0' + data};
}

}  // namespace stepwell::fuzz
