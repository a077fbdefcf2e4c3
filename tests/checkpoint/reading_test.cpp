#include <fmt/core.h>

#include <algorithm>
#include <random>

#include "storage/run/checkpoint/manifest_json.h"
#include "storage/run/reading/local_folder.h"
#include "tests/checkpoint/fixture.h"

namespace stepwell::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : random_(seed) {}

  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random_() % static_cast<std::uint64_t>(high - low + 1));
  }

  Box box_in(const Shape& shape) {
    Box box;
    for (const std::int64_t size : shape) {
      const bool full = between(0, 2) == 0;
      box.start.push_back(full ? 0 : between(0, size - 1));
      box.extent.push_back(full ? size : between(1, size - box.start.back()));
    }
    return box;
  }

  // Covers the first rows with flat ranges and the others with boxes.
  std::vector<Region> tiling(const Shape& shape) {
    std::vector<Region> regions;
    const std::int64_t rows = between(0, shape[0]);
    const std::int64_t flat_end = rows * (element_count(shape) / shape[0]);
    for (std::int64_t at = 0; at < flat_end;) {
      const std::int64_t count = between(1, flat_end - at);
      regions.emplace_back(FlatRange{at, count});
      at += count;
    }
    Box rest{Shape(shape.size()), shape};
    rest.start[0] = rows;
    rest.extent[0] -= rows;
    split(rest, between(0, 4), regions);
    std::shuffle(regions.begin(), regions.end(), random_);
    return regions;
  }

 private:
  void split(Box box, std::int64_t depth, std::vector<Region>& regions) {
    const auto axis = static_cast<std::size_t>(between(0, std::ssize(box.start) - 1));
    if (depth == 0) {
      regions.emplace_back(box);
      return;
    }
    Box second = box;
    box.extent[axis] = between(0, box.extent[axis]);
    second.start[axis] += box.extent[axis];
    second.extent[axis] -= box.extent[axis];
    split(box, depth - 1, regions);
    split(second, depth - 1, regions);
  }

  std::mt19937_64 random_;
};

// Element by element: does every unbroken stretch start and end on a byte?
bool on_bytes(const TensorSpec& spec, const Region& region) {
  const std::vector<std::int64_t> elements = elements_of(spec.shape, region);
  const int bits = dtype_bits(spec.dtype);
  for (std::size_t i = 0; i < elements.size(); ++i) {
    const bool starts = i == 0 || elements[i - 1] + 1 != elements[i];
    const bool ends = i + 1 == elements.size() || elements[i] + 1 != elements[i + 1];
    if ((starts && elements[i] * bits % 8 != 0) || (ends && (elements[i] + 1) * bits % 8 != 0)) {
      return false;
    }
  }
  return true;
}

struct Sample {
  TensorSpec spec;
  std::string bytes;
  std::vector<Region> regions;
};

Sample random_sample(Dice& dice, const std::string& name, DType dtype) {
  while (true) {
    Sample sample{{name, dtype, Shape(dice.between(1, 4)), Section::kModel, {"tied." + name}}};
    for (std::int64_t& size : sample.spec.shape) size = dice.between(1, 6);
    sample.regions = dice.tiling(sample.spec.shape);
    const auto fits = [&](const Region& region) { return on_bytes(sample.spec, region); };
    if (!std::all_of(sample.regions.begin(), sample.regions.end(), fits)) continue;
    sample.bytes = random_bytes(byte_size(dtype, sample.spec.shape), dice.between(0, 1 << 30));
    return sample;
  }
}

class Reading : public CheckpointFixture {
 protected:
  // Hashes the files again in tiny blocks, so that small tensors cross many of them.
  entry::Publish with_block_size(const entry::Publish& published, std::uint64_t block_size) {
    Manifest manifest = open(published).manifest();
    for (FileEntry& file : manifest.files) {
      const std::string content = *store->read(file.path, kGiB);
      file.block_size = block_size;
      file.blocks.clear();
      for (std::size_t at = 0; at < content.size(); at += block_size) {
        file.blocks.push_back(hash_text(std::string_view(content).substr(at, block_size)));
      }
    }
    return replace_manifest(manifest);
  }

  entry::Publish replace_manifest(const Manifest& manifest) {
    const std::string text = encode_manifest(manifest).text;
    store->put(manifest.id.folder() + "/manifest.json", text);
    return publish_entry(manifest, text, 0);
  }

  // In MiB: where each read began and how long it was, rounded up.
  std::vector<std::pair<std::uint64_t, std::uint64_t>> take_reads() {
    std::vector<std::pair<std::uint64_t, std::uint64_t>> reads;
    for (const auto& read : std::exchange(store->reads, {})) {
      reads.emplace_back(read.offset / kMiB, divide_up(read.into.size(), kMiB));
    }
    return reads;
  }

  static void expect_random_boxes(CheckpointReader& reader, const std::vector<Sample>& samples,
                                  Dice& dice) {
    std::vector<TensorTarget> targets;
    std::vector<std::string> got(samples.size() * 3);
    std::vector<std::string> expected;
    for (std::size_t i = 0; i < got.size(); ++i) {
      const auto& [spec, bytes, regions] = samples[i % samples.size()];
      Box box = dice.box_in(spec.shape);
      for (; !on_bytes(spec, box); box = dice.box_in(spec.shape)) {
        ASSERT_TRUE(
            throws(ErrorCode::kInvalid, {"splits a byte"}, [&] { check_region(spec, box); }));
      }
      expected.push_back(cut(spec, bytes, box).bytes);
      got[i].resize(expected[i].size());
      targets.push_back({i % 2 == 0 ? spec.name : spec.aliases[0],
                         {got[i].data(), spec.dtype, box.extent},
                         box.start});
    }
    reader.read(targets);
    for (std::size_t i = 0; i < got.size(); ++i) ASSERT_EQ(got[i], expected[i]) << targets[i].name;
  }

  static void expect_random_stretches(CheckpointReader& reader, const std::vector<Sample>& samples,
                                      Dice& dice) {
    const auto& tensors = reader.manifest().tensors;
    ASSERT_EQ(tensors.size(), samples.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const std::string& bytes = samples[std::stoul(tensors[i].spec.name)].bytes;
      const std::int64_t from = dice.between(0, std::ssize(bytes));
      std::string got(dice.between(0, std::ssize(bytes) - from), '?');
      reader.read_bytes({{i, std::uint64_t(from), std::as_writable_bytes(std::span(got))}});
      ASSERT_EQ(got, bytes.substr(from, got.size())) << tensors[i].spec.name;
    }
  }

  const TensorSpec big{"big", DType::kU8, {6, kMiB}};
};

TEST_F(Reading, RandomTilingsOfEveryTypeReadAsOtherRandomBoxes) {
  for (std::uint64_t seed = 0; seed < 25; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Dice dice(seed);
    std::vector<Sample> samples;
    std::vector<std::vector<Part>> ranks(dice.between(1, 4));
    for (const DType dtype : all_dtypes()) {
      const Sample& sample =
          samples.emplace_back(random_sample(dice, std::to_string(samples.size()), dtype));
      for (const Region& region : sample.regions) {
        ranks[dice.between(0, std::ssize(ranks) - 1)].push_back(
            cut(sample.spec, sample.bytes, region));
      }
    }
    CheckpointReader reader = open(with_block_size(save(ranks), dice.between(3, 60)));
    expect_random_boxes(reader, samples, dice);
    expect_random_stretches(reader, samples, dice);
    verify_all(reader);
  }
}

TEST(Tiling, AgreesWithCountingEveryElement) {
  int refused = 0;
  for (std::uint64_t seed = 0; seed < 1500; ++seed) {
    Dice dice(seed);
    auto [spec, bytes, regions] = random_sample(dice, "w", DType::kU8);
    if (seed % 2 == 0) regions.pop_back();
    if (seed % 3 == 0) regions.emplace_back(dice.box_in(spec.shape));
    std::vector<int> counts(bytes.size());
    for (const Region& region : regions) {
      for (const std::int64_t element : elements_of(spec.shape, region)) ++counts[element];
    }
    const auto fault = std::find_if(counts.begin(), counts.end(), [](int n) { return n != 1; });
    const auto check = [&spec = spec, &regions = regions] { check_tiling(spec, regions); };
    if (fault == counts.end()) {
      EXPECT_NO_THROW(check()) << seed;
    } else {
      ++refused;
      EXPECT_TRUE(throws(ErrorCode::kInvalid, {*fault == 0 ? "gap" : "overlap"}, check)) << seed;
    }
  }
  EXPECT_GT(refused, 500);
  EXPECT_LT(refused, 1200);
}

TEST_F(Reading, ScalarsEmptyTensorsAndPerRankValues) {
  const TensorSpec scalar{"step", DType::kI64, {}};
  const TensorSpec empty{"none", DType::kF32, {0, 4}};
  const auto own = [](int rank, std::int64_t size) {
    return TensorSpec{"rng", DType::kU8, {size}, Section::kState, {}, {{rank, OnResize::kKeepOwn}}};
  };
  CheckpointReader reader = open(save({{whole(empty, ""), whole(own(0, 2), "ab")},
                                       {whole(empty, ""), whole(scalar, "12345678")},
                                       {whole(own(2, 3), "xyz")}}));
  EXPECT_EQ(read_all(reader, scalar), "12345678");
  EXPECT_EQ(read_all(reader, empty), "");
  EXPECT_EQ(read_all(reader, own(0, 2)), "ab");
  EXPECT_EQ(read_all(reader, own(2, 3)), "xyz");
  EXPECT_EQ(*reader.find("rng", 2), own(2, 3));
  EXPECT_EQ(reader.find("rng", 1), nullptr);
  EXPECT_EQ(reader.find("rng"), nullptr);
  EXPECT_EQ(reader.find("step", -1), nullptr);
  EXPECT_TRUE(
      throws(ErrorCode::kMismatch, {"per-rank"}, [&] { return read_all(reader, own(1, 2)); }));
}

TEST_F(Reading, AMismatchIsFoundBeforeAnyTargetIsWritten) {
  CheckpointReader reader = open(save({{whole({"w", DType::kU8, {2, 2}}, "abcd")}}));
  std::string memory = "????";
  const auto refused = [&](const TensorTarget& bad, std::string_view words) {
    return throws(ErrorCode::kMismatch, {words},
                  [&] { reader.read({{"w", {memory.data(), DType::kU8, {2, 2}}}, bad}); });
  };
  EXPECT_TRUE(refused({"v", {memory.data(), DType::kU8, {2, 2}}}, "no tensor 'v'; it has w"));
  EXPECT_TRUE(refused({"w", {memory.data(), DType::kI8, {2, 2}}}, "not I8 [2, 2]"));
  EXPECT_TRUE(refused({"w", {memory.data(), DType::kU8, {4}}}, "is U8 [2, 2]"));
  EXPECT_TRUE(refused({"w", {memory.data(), DType::kU8, {2, 2}}, {1, 0}}, "lies outside"));
  EXPECT_TRUE(refused({"w", {memory.data(), DType::kU8, {1, 1}}, {-1, 0}}, "lies outside"));
  EXPECT_TRUE(refused({"w", {memory.data(), DType::kU8, {1}}, {0}}, "lies outside"));
  EXPECT_EQ(memory, "????");
}

TEST_F(Reading, OnlyTheBlocksNeededAreReadOnceEachAndInOrder) {
  const TensorSpec spec{"w", DType::kU8, {3, 3 * kMiB}};
  const std::string bytes = random_bytes(9 * kMiB, 1);
  CheckpointReader reader = open(save({{whole(spec, bytes)}}));
  store->window = 4 * kMiB;
  std::string row(2 * kMiB, '?');
  std::string column(3, '?');
  reader.read({{"w", {row.data(), DType::kU8, {1, 2 * kMiB}}, {2, 0}},
               {"w", {column.data(), DType::kU8, {3, 1}}, {0, 5}}});
  EXPECT_TRUE(row == bytes.substr(6 * kMiB, 2 * kMiB));
  EXPECT_EQ(column, std::string({bytes[5], bytes[3 * kMiB + 5], bytes[6 * kMiB + 5]}));
  EXPECT_THAT(take_reads(), ElementsAre(Pair(0, 1), Pair(3, 1), Pair(6, 3)));

  reader.verify_file(0);  // the header, then what is left
  EXPECT_THAT(take_reads(), ElementsAre(Pair(0, 1), Pair(1, 2), Pair(4, 2), Pair(9, 1)));
  EXPECT_TRUE(read_all(reader, spec) == bytes);
  EXPECT_THAT(take_reads(), ElementsAre(Pair(0, 4), Pair(4, 4), Pair(8, 2)));
}

TEST_F(Reading, BlocksInsideATargetGoStraightToItAndFeedOtherTargets) {
  const std::string bytes = random_bytes(6 * kMiB, 2);
  CheckpointReader reader = open(save({{whole(big, bytes)}}));
  std::string first(bytes.size(), '?');
  std::string second(bytes.size(), '?');
  reader.read({{"big", {first.data(), DType::kU8, big.shape}},
               {"big", {second.data(), DType::kU8, big.shape}},
               {"big", {first.data(), DType::kU8, big.shape}}});
  EXPECT_TRUE(first == bytes && second == bytes);
  const auto direct = [&](const WatchedStore::Read& read) {
    const auto inside = [&](const std::string& target) {
      const Bytes memory = bytes_of(target);
      return read.into.data() >= memory.data() && read.into.data() < memory.data() + memory.size();
    };
    return inside(first) || inside(second);
  };
  EXPECT_EQ(store->reads.size(), 7);
  EXPECT_EQ(std::count_if(store->reads.begin(), store->reads.end(), direct),
            6);  // not the header's
}

TEST_F(Reading, AFlippedBitIsNamedAndSparesOtherBlocks) {
  const std::string bytes = random_bytes(6 * kMiB, 3);
  const auto published = save({{whole(big, bytes)}});
  const std::string key = published.id.folder() + "/model.safetensors";
  flip_bit(key, 4 * kMiB + 999);
  CheckpointReader reader = open(published);
  const auto named = [&](const auto& action) {
    return throws(ErrorCode::kDamaged, {store->url(key), "bytes 4194304 to 5242879"}, action);
  };
  EXPECT_TRUE(read_box(reader, big, {{1, 0}, {1, kMiB}}) == bytes.substr(kMiB, kMiB));
  EXPECT_TRUE(named([&] { return read_all(reader, big); }));
  EXPECT_TRUE(named([&] { reader.verify_file(0); }));
  EXPECT_TRUE(named([&] { reader.verify_file(0); }));
  std::array<std::byte, 2> two{};
  EXPECT_TRUE(named([&] { reader.open_file(0)->read_at(4 * kMiB - 1, two); }));
  EXPECT_TRUE(named([&] { export_checkpoint(reader, folder.path() / "out", false); }));
  EXPECT_THAT(files_in("out"), IsEmpty());
}

TEST_F(Reading, EveryKindOfDamageToEveryFileIsNamed) {
  const TensorSpec state{"moment", DType::kU8, {3}, Section::kState};
  const auto published = save({{whole({"w", DType::kU8, {2}}, "ab")}, {whole(state, "xyz")}},
                              {.side_files = {{"config.json", "{}"}}});
  const std::vector<std::string> names = files_in(published.id.folder());
  ASSERT_EQ(names.size(), 7);
  for (const std::string& name : names) {
    const std::string key = fmt::format("{}/{}", published.id.folder(), name);
    const std::string good = *store->read(key, kMiB);
    const auto named = [&](std::string_view fault) {
      return throws(ErrorCode::kDamaged, {store->url(key), fault}, [&] {
        CheckpointReader reader = open(published);
        verify_all(reader);
      });
    };
    const bool manifest = name == "manifest.json";
    flip_bit(key, good.size() - 1);
    EXPECT_TRUE(named("altered"));
    store->put(key, good.substr(0, good.size() - 1));
    EXPECT_TRUE(named(manifest ? "altered" : "truncated"));
    store->put(key, good + " ");
    EXPECT_TRUE(named(manifest ? "altered" : "too long"));
    store->remove({key});
    EXPECT_TRUE(named("missing"));
    EXPECT_TRUE(throws(ErrorCode::kDamaged, {name}, [&] { open(published).check_sizes(); }));
    store->put(key, good);
  }
  EXPECT_NO_THROW(open(published).check_sizes());
}

TEST_F(Reading, AFailingStoreIsNotDamageButAVanishingFileIs) {
  CheckpointReader reader = open(save({{whole({"w", DType::kU8, {2}}, "ab")}}));
  store->on_call = [](auto, auto) { throw Error(ErrorCode::kTimeout, "no answer"); };
  EXPECT_TRUE(throws(ErrorCode::kTimeout, {"no answer"}, [&] { reader.verify_file(0); }));
  store->on_call = [&](auto, auto key) { std::filesystem::resize_file(store->url(key), 1); };
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {"cut short"}, [&] { reader.verify_file(0); }));
}

TEST_F(Reading, StaleAbsenceIsOutwaitedAndRealAbsenceCostsOneLag) {
  const TensorSpec spec{"w", DType::kU8, {2}};
  const auto published = save({{whole(spec, "ab")}});
  store->lag = std::chrono::seconds(65);
  Instant start = env.clock->now();
  store->looks_absent = [&](std::string_view key) {
    return env.clock->now() < start + (key.ends_with(".json") ? store->lag / 2 : store->lag);
  };
  CheckpointReader patient = open(published);
  EXPECT_EQ(read_all(patient, spec), "ab");

  start = env.clock->now();
  store->looks_absent = [](std::string_view key) { return key.ends_with(".safetensors"); };
  CheckpointReader reader = open(published);
  for (const std::size_t file : {0, 1}) {
    EXPECT_TRUE(throws(ErrorCode::kDamaged, {"missing"}, [&] { reader.verify_file(file); }));
  }
  EXPECT_EQ(env.clock->now() - start, store->lag);
}

TEST_F(Reading, AManifestMustBeTheRightOneEvenWithoutTheLog) {
  const auto first = save({{}});
  const auto second = save({{}});
  const auto salvage = [&](const CheckpointId& id) { CheckpointReader(store, env, id, ""); };
  const std::string key = first.id.folder() + "/manifest.json";
  store->put(second.id.folder() + "/manifest.json", *store->read(key, kMiB));
  EXPECT_NO_THROW(salvage(first.id));
  EXPECT_TRUE(
      throws(ErrorCode::kDamaged, {"belongs to", first.id.str()}, [&] { salvage(second.id); }));
  EXPECT_TRUE(throws(ErrorCode::kUnsupported, {"blake3"},
                     [&] { CheckpointReader(store, env, first.id, "blake3:00"); }));
  flip_bit(key, 100);
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {"checksum"}, [&] { salvage(first.id); }));
}

TEST_F(Reading, VerifyFindsAHeaderThatDisagreesWithTheManifest) {
  Manifest manifest =
      open(save({{whole({"a", DType::kU8, {2}}, "ab"), whole({"b", DType::kU8, {2}}, "cd")}}))
          .manifest();
  std::swap(manifest.tensors[0].pieces, manifest.tensors[1].pieces);
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {"model.safetensors", "disagrees", "'a'"},
                     [&] { open(replace_manifest(manifest)).verify_file(0); }));
}

TEST_F(Reading, AnOpenFileServesAnyRangeAfterItsReaderHasGone) {
  const auto published =
      with_block_size(save({{whole({"w", DType::kU8, {99}}, random_bytes(99, 4))}}), 16);
  const std::string content = *store->read(published.id.folder() + "/model.safetensors", kMiB);
  const auto source = open(published).open_file(0);
  Dice dice(0);
  for (int i = 0; i < 500; ++i) {
    const std::int64_t from = dice.between(0, std::ssize(content));
    std::string got(dice.between(0, std::ssize(content) - from), '?');
    source->read_at(from, std::as_writable_bytes(std::span(got)));
    ASSERT_EQ(got, content.substr(from, got.size()));
  }
}

TEST_F(Reading, OffsetsPassFourGiB) {
  constexpr std::int64_t kRow = (std::int64_t{3} << 30) + 8;
  const TensorSpec spec{"huge", DType::kU8, {3, kRow}};
  const ShardLayout layout = lay_out_shard(Section::kModel, 1, 1, {{spec, FlatRange{0, 3 * kRow}}});
  ASSERT_EQ(layout.size, layout.header.size() + 3 * kRow);

  // A sparse file with a mark at the start of each row; only those blocks have real hashes.
  Manifest manifest{"run-id", next_id()};
  FileEntry file{manifest.id.folder() + "/model.safetensors", FileEntry::Role::kModel, layout.size};
  file.blocks.resize(divide_up(file.size, kMiB));
  store->put(file.path, "");
  std::filesystem::resize_file(store->url(file.path), file.size);
  for (std::uint64_t row = 0; row < 3; ++row) {
    const std::uint64_t mark = layout.offsets[0] + row * kRow + row;
    flip_bit(file.path, mark);
    std::string block(kMiB, '\0');
    block[mark % kMiB] = 1;
    file.blocks[mark / kMiB] = hash_text(block);
  }
  manifest.files = {file};
  manifest.tensors = {{spec, {{layout.items[0].region, 0, layout.offsets[0]}}}};
  CheckpointReader reader = open(replace_manifest(manifest));
  EXPECT_EQ(read_box(reader, spec, {{0, 0}, {3, 3}}), std::string("\1\0\0\0\1\0\0\0\1", 9));
  EXPECT_THAT(take_reads(), ElementsAre(Pair(0, 1), Pair(3072, 1), Pair(6144, 1)));
}

TEST_F(Reading, ExportIsTheSameFileHoweverTheModelWasSharded) {
  // Larger than what export holds in memory at once.
  const TensorSpec wide{"wide", DType::kU8, {2, 17 * kMiB}, Section::kModel, {"tied"}};
  const Part bias = whole({"bias", DType::kF32, {1}}, "1234");
  const std::string a = random_bytes(kMiB, 5);
  const std::string b(16 * kMiB, 'b');
  const std::string c = random_bytes(kMiB, 6);
  const auto as_one = save({{bias, whole(wide, a + b + c + b)}});
  CheckpointReader split = open(save({{{wide, Box{{0, kMiB}, {2, 16 * kMiB}}, b + b}},
                                      {{wide, Box{{0, 0}, {2, kMiB}}, a + c}, bias}},
                                     {.side_files = {{"config.json", "{}"}}}));
  export_checkpoint(split, folder.path() / "out/new", false);
  EXPECT_THAT(files_in("out/new"), ElementsAre("config.json", "model.safetensors"));
  EXPECT_TRUE(store->read("out/new/model.safetensors", kGiB) ==
              store->read(as_one.id.folder() + "/model.safetensors", kGiB));
}

TEST_F(Reading, ALocalFolderJoinsFlatRangesUnderAFreeName) {
  const TensorSpec spec{"w", DType::kU8, {2, 3}};
  const auto as_one = save({{whole(spec, "abcdef")}});
  CheckpointReader split =
      open(save({{{spec, FlatRange{0, 4}, "abcd"}}, {{spec, FlatRange{4, 2}, "ef"}}},
                {.side_files = {{"joined.safetensors", "mine"}}}));
  LocalFolder local(store, Env::system(), split);
  const auto joined = open_store(local.get(false).string(), Env::system());
  EXPECT_EQ(joined->read("joined.safetensors", kMiB), "mine");
  EXPECT_EQ(joined->read("_joined.safetensors", kMiB),
            store->read(as_one.id.folder() + "/model.safetensors", kMiB));
  EXPECT_THAT(joined->read("model.safetensors.index.json", kMiB).value_or(""),
              testing::HasSubstr(R"("w":"_joined.safetensors")"));
}

TEST_F(Reading, ExportReplacesNothingUnlessAskedAndNeverACheckpoint) {
  const auto published =
      save({{whole({"w", DType::kU8, {2}}, "ab")}}, {.side_files = {{"config.json", "new"}}});
  CheckpointReader reader = open(published);
  store->put("out/config.json", "mine");
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"config.json exists"},
                     [&] { export_checkpoint(reader, folder.path() / "out", false); }));
  EXPECT_THAT(files_in("out"), ElementsAre("config.json"));
  export_checkpoint(reader, folder.path() / "out", true);
  EXPECT_EQ(store->read("out/config.json", kKiB), "new");
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"checkpoint's own folder"},
                     [&] { export_checkpoint(reader, store->url(published.id.folder()), true); }));
  CheckpointReader empty = open(save({{}}));
  EXPECT_TRUE(throws(ErrorCode::kNotFound, {"no model tensors"},
                     [&] { export_checkpoint(empty, folder.path() / "out", true); }));
}

}  // namespace
}  // namespace stepwell::test
