// sample_checkpoint FOLDER: saves one model in several ways below FOLDER/run and exports each save
// to FOLDER/export-STEP, for other programs to read. Byte i of every tensor is (7 i + 1) mod 256.
#include <fmt/core.h>

#include "storage/run/checkpoint/checkpoint_reader.h"
#include "tests/checkpoint/saving.h"

namespace stepwell::test {
namespace {

constexpr std::int64_t kFirstOfFormat2 = 5;

using Ranks = std::vector<std::vector<Part>>;

std::string pattern(const TensorSpec& spec) {
  std::string bytes(byte_size(spec.dtype, spec.shape), '\0');
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(7 * i + 1);
  return bytes;
}

std::vector<TensorSpec> model() {
  std::vector<TensorSpec> specs{
      {"scalar", DType::kF64, {}},
      {"empty", DType::kF32, {0, 3}},
      {"odd \"name\"\\\n/ü", DType::kU8, {3}},
      {"embed", DType::kF32, {4, 8}, Section::kModel, {"head", "format"}}};
  for (const DType dtype : all_dtypes()) {
    specs.push_back({std::string(dtype_name(dtype)), dtype, {4, 8}});
  }
  return specs;
}

Ranks spread(std::size_t count, bool split) {
  Ranks ranks(count);
  std::size_t next = 0;
  for (const TensorSpec& spec : model()) {
    if (split && spec.shape == Shape{4, 8}) {
      ranks[0].push_back(cut(spec, pattern(spec), FlatRange{0, 16}));
      ranks[1].push_back(cut(spec, pattern(spec), Box{{2, 4}, {2, 4}}));
      ranks[2].push_back(cut(spec, pattern(spec), Box{{2, 0}, {2, 4}}));
    } else {
      ranks[next++ % count].push_back(whole(spec, pattern(spec)));
    }
  }
  for (std::size_t rank = 0; rank < count; ++rank) {
    const PerRank owner{static_cast<int>(rank)};
    const TensorSpec spec{"random", DType::kU8, {5}, Section::kState, {}, owner};
    ranks[rank].push_back(whole(spec, pattern(spec)));
  }
  return ranks;
}

// 16,500 pieces, which is enough for a piece table.
Ranks shredded() {
  const TensorSpec spec{"shredded", DType::kU8, {16500}};
  const std::string bytes = pattern(spec);
  Ranks ranks(1);
  for (std::int64_t i = 0; i < spec.shape[0]; ++i)
    ranks[0].push_back(cut(spec, bytes, FlatRange{i, 1}));
  return ranks;
}

void save_samples(const std::string& folder) {
  const Env env = Env::system();
  const auto store = open_store(folder + "/run", env);
  const CheckpointExtras extras{{{"epoch", "3"}}, {{"loss", 0.5}}, {{"config.json", "{}\n"}}};
  std::int64_t step = 0;
  for (const Ranks& ranks : {spread(1, false), spread(3, false), spread(3, true), shredded(),
                             spread(3, false), spread(3, true)}) {
    const CheckpointId id{++step, "0123abcd", 1};
    SealRequest request = write_ranks(*store, id, ranks, extras);
    if (step >= kFirstOfFormat2) request = with_tables(*store, std::move(request));
    const auto published = seal_checkpoint(*store, env, std::move(request));
    CheckpointReader reader(store, env, id, published.manifest_hash);
    export_checkpoint(reader, fmt::format("{}/export-{}", folder, step), false);
  }
}

}  // namespace
}  // namespace stepwell::test

int main(int argc, char** argv) {
  if (argc != 2) {
    fmt::print(stderr, "usage: sample_checkpoint FOLDER\n");
    return 2;
  }
  stepwell::test::save_samples(argv[1]);
  return 0;
}
