#include <fmt/core.h>

#include <random>
#include <set>

#include "storage/run/checkpoint/grid.h"
#include "storage/run/checkpoint/manifest_json.h"
#include "storage/run/checkpoint/names.h"
#include "tests/checkpoint/fixture.h"

namespace stepwell::test {
namespace {

using testing::ElementsAre;
using testing::UnorderedElementsAreArray;

// Cuts every piece along `axis` as torch.chunk does, for ranks that are `rank_step` apart.
std::vector<SavedRegion> chunk_all(const std::vector<SavedRegion>& pieces, std::size_t axis,
                                   std::int64_t count, int rank_step) {
  std::vector<SavedRegion> smaller;
  for (const auto& [region, rank] : pieces) {
    const Box& box = std::get<Box>(region);
    const std::int64_t size = (box.extent[axis] + count - 1) / count;
    for (int i = 0; i * size < box.extent[axis]; ++i) {
      Box part = box;
      part.start[axis] += i * size;
      part.extent[axis] = std::min(size, box.extent[axis] - (i * size));
      smaller.push_back({part, rank + (i * rank_step)});
    }
  }
  return smaller;
}

Box draw_box(const Shape& shape, std::mt19937& random) {
  Box box;
  for (const std::int64_t size : shape) {
    box.start.push_back(static_cast<std::int64_t>(random() % size));
    box.extent.push_back(1 + static_cast<std::int64_t>(random() % (size - box.start.back())));
  }
  return box;
}

// Meshes that may count down, a few pieces that have gone astray, or flat ranges.
std::vector<SavedRegion> draw_pieces(const Shape& shape, int ranks, std::mt19937& random) {
  std::vector<SavedRegion> pieces{{Box{Shape(shape.size()), shape}, 100 * ranks}};
  for (auto cuts = shape.empty() ? 0 : random() % 4; cuts > 0; --cuts) {
    const std::size_t axis = random() % shape.size();
    const auto count = static_cast<std::int64_t>(1 + (random() % 5));
    pieces = chunk_all(pieces, axis, count, static_cast<int>(random() % 5) - 2);
  }
  if (random() % 5 == 0) {
    pieces.clear();
    const auto size = static_cast<std::int64_t>(1 + (random() % 9));
    for (std::int64_t at = 0; at < element_count(shape); at += size) {
      pieces.push_back({FlatRange{at, std::min(size, element_count(shape) - at)},
                        static_cast<int>(pieces.size())});
    }
  }
  for (SavedRegion& piece : pieces) piece.rank = (random() % 9 == 0 ? 0 : piece.rank) % ranks;
  return pieces;
}

TEST(Grids, ARegularTilingIsAFewNumbers) {
  const Shape shape{128256, 8192};
  const auto pieces = chunk_all(chunk_all({{Box{{0, 0}, shape}}}, 0, 8, 1), 0, 128, 8);
  const Tiling tiling = make_tiling(pieces);
  ASSERT_EQ(tiling.size(), 2);  // the full chunks, and the short ones
  EXPECT_THAT(find_pieces(shape, tiling, {{0, 0}, shape}), UnorderedElementsAreArray(pieces));
  EXPECT_THAT(find_pieces(shape, tiling, std::get<Box>(pieces[700].region)),
              ElementsAre(pieces[700]));
}

TEST(Grids, RefuseWhatLeavesTheTensorOrTheRanks) {
  const TensorSpec spec{"w", DType::kU8, {8}};
  const auto refused = [&](std::int64_t extent, int rank, Repeat repeat) {
    return throws(ErrorCode::kInvalid, {"tiling of tensor 'w'"},
                  [&] { check_grids(spec, {{Box{{0}, {extent}}, rank, {repeat}}}, 4); });
  };
  EXPECT_NO_THROW(check_grids(spec, {{Box{{0}, {2}}, 3, {{0, 4, 2, -1}}}}, 4));
  EXPECT_TRUE(refused(2, 2, {0, 4, 2, -1}));
  EXPECT_TRUE(refused(2, 1, {0, 4, 2, 1}));
  EXPECT_TRUE(refused(2, 0, {1, 4, 2, 1}));
  EXPECT_TRUE(refused(2, 0, {0, 4, 3, 1}));
  EXPECT_TRUE(refused(2, 0, {0, 4, 0, 1}));
  EXPECT_TRUE(refused(2, 0, {0, 3, 2, 1}));
  EXPECT_TRUE(refused(2, 0, {0, std::int64_t{1} << 62, std::int64_t{1} << 62, 0}));
}

class Tables : public CheckpointFixture {
 protected:
  using Ranks = std::vector<std::vector<Part>>;

  entry::Publish save_tabled(const Ranks& ranks, const std::function<void(Manifest&)>& spoil = {}) {
    const SealRequest listed = write_ranks(*store, next_id(), ranks, {.side_files = {{"a", "b"}}});
    return seal_checkpoint(*store, env, with_tables(*store, listed, spoil));
  }

  // A row of `w` on each of four ranks, and a value of its own.
  Ranks rows() {
    Ranks ranks(4);
    for (int rank = 0; rank < 4; ++rank) {
      ranks[rank] = {cut(w, "abcdefgh", Box{{rank, 0}, {1, 2}}),
                     whole(own(rank), std::to_string(rank))};
    }
    return ranks;
  }

  static TensorSpec own(int rank) {
    return {"own", DType::kU8, {1}, Section::kState, {}, PerRank{rank}};
  }

  const TensorSpec w{"w", DType::kU8, {4, 2}};
};

TEST_F(Tables, AnyBoxOfAnyTilingReadsBack) {
  for (unsigned seed = 0; seed < 6; ++seed) {
    std::mt19937 random(seed);
    Ranks ranks(1 + (random() % 7));
    std::vector<Part> model;
    for (int i = 0; i < 40; ++i) {
      TensorSpec spec{std::to_string(i), DType::kU16, Shape(random() % 4),
                      static_cast<Section>(i % 2)};
      for (std::int64_t& size : spec.shape) size = static_cast<std::int64_t>(1 + (random() % 10));
      model.push_back(whole(spec, random_bytes(byte_size(spec.dtype, spec.shape), random())));
      for (const auto& [region, rank] :
           draw_pieces(spec.shape, static_cast<int>(ranks.size()), random)) {
        ranks[rank].push_back(cut(spec, model.back().bytes, region));
      }
    }
    CheckpointReader reader = open(save_tabled(ranks));
    verify_all(reader);
    for (const auto& [spec, region, bytes] : model) {
      for (int tries = 0; tries < 5; ++tries) {
        const Box box = draw_box(spec.shape, random);
        ASSERT_EQ(read_box(reader, spec, box), cut(spec, bytes, box).bytes) << "seed " << seed;
      }
    }
  }
}

TEST_F(Tables, AReaderFindsEveryFileAndValueThatWasPublished) {
  const entry::Publish published = save_tabled(rows());
  CheckpointReader reader = open(published);
  std::uint64_t bytes = 0;
  for (const ListItem& item : store->list(published.id.folder(), {.recursive = true})) {
    EXPECT_TRUE(is_checkpoint_file(item.name) || item.name == "a") << item.name;
    bytes += item.size;
  }
  EXPECT_EQ(published.bytes, bytes);
  EXPECT_EQ(publish_entry(reader.manifest(), reader.manifest_text(), 0).bytes, bytes);
  EXPECT_THAT(published.side_files, ElementsAre("a"));
  EXPECT_EQ(list_tensors(reader.manifest()).size(), 5);
  EXPECT_EQ(read_all(reader, own(2)), "2");
  EXPECT_EQ(store->size(published.id.folder() + "/model.safetensors.index.json"), std::nullopt);
}

TEST_F(Tables, ARankReadsOnlyItsOwnTableAndRankZeros) {
  const entry::Publish published = save_tabled(rows());
  std::set<std::string> opened;
  store->looks_absent = [&](std::string_view key) {
    opened.emplace(key.substr(key.rfind('/') + 1));
    return false;
  };
  CheckpointReader reader(store, env, published.id, published.manifest_hash, {{2, 4}});
  EXPECT_EQ(read_box(reader, w, {{2, 0}, {1, 2}}), "ef");
  for (const std::size_t file : reader.files_for(2, 4)) reader.verify_file(file);
  EXPECT_THAT(opened, ElementsAre("manifest.json", "model-00003-of-00004.safetensors",
                                  "shards-00001-of-00004.json", "shards-00003-of-00004.json",
                                  "state-00003-of-00004.safetensors", "tensors.json"));
  EXPECT_EQ(read_all(reader, own(3)), "3");
}

TEST_F(Tables, DamageToAnyFileIsNamedAndSomeRankMeetsIt) {
  const entry::Publish published = save_tabled(rows());
  const auto verify_by_ranks = [&](int ranks) {
    for (int rank = 0; rank < ranks; ++rank) {
      CheckpointReader reader(store, env, published.id, published.manifest_hash, {{rank, ranks}});
      for (const std::size_t file : reader.files_for(rank, ranks)) reader.verify_file(file);
    }
  };
  const auto verify_whole = [&] {
    CheckpointReader reader = open(published);
    verify_all(reader);
  };
  for (const std::string& name : files_in(published.id.folder())) {
    const std::string key = published.id.folder() + "/" + name;
    const std::string good = *store->read(key, kMiB);
    flip_bit(key, good.size() - 1);
    EXPECT_TRUE(throws(ErrorCode::kDamaged, {name, "altered"}, verify_whole));
    for (const int ranks : {1, 3, 7}) {
      EXPECT_TRUE(throws(ErrorCode::kDamaged, {name}, [&] { verify_by_ranks(ranks); }));
    }
    store->remove({key});
    EXPECT_TRUE(throws(ErrorCode::kDamaged, {name, "missing"}, verify_whole));
    store->put(key, good);
  }
  verify_whole();
}

TEST_F(Tables, ATilingThatTheShardsDoNotBearOutIsDamage) {
  const auto refused = [&](const Repeat& repeat, int rank, std::string_view words) {
    const auto published = save_tabled(rows(), [&](Manifest& tiled) {
      tiled.tilings[0] = {{Box{{0, 0}, {1, 2}}, rank, {{0, 2, 1, 1}, repeat}}};
    });
    CheckpointReader reader = open(published);
    EXPECT_TRUE(throws(ErrorCode::kDamaged, {words}, [&] { verify_all(reader); }));
    EXPECT_TRUE(throws(ErrorCode::kDamaged, {words}, [&] { return read_all(reader, w); }));
  };
  refused({0, 2, 1, 1}, 0, "overlap at element [1, 0]");
  refused({0, 2, 2, -2}, 2, "lists no shard that has the piece");
}

TEST_F(Tables, TheWriterRefusesShardsThatDoNotAddUp) {
  Ranks ranks = rows();
  ranks[3].erase(ranks[3].begin());
  const auto claim_all_rows = [](Manifest& tiled) { tiled.tilings[0][0].repeats[0].count = 4; };
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"saved 6 bytes of tensors that have 8"},
                     [&] { return save_tabled(ranks, claim_all_rows); }));

  const SealRequest request = with_tables(*store, write_ranks(*store, next_id(), rows()));
  store->remove({request.id.folder() + "/tables/shards-00003-of-00004.json"});
  EXPECT_TRUE(throws(ErrorCode::kStorage, {"rank 2 wrote", "it missing"},
                     [&] { return seal_checkpoint(*store, env, request); }));
}

}  // namespace
}  // namespace stepwell::test
