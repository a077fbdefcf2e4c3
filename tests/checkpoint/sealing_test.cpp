#include <fmt/core.h>

#include <cmath>
#include <future>

#include "storage/run/checkpoint/manifest_json.h"
#include "storage/run/checkpoint/safetensors.h"
#include "tests/checkpoint/fixture.h"

namespace stepwell::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Not;

class Sealing : public CheckpointFixture {
 protected:
  const TensorSpec w{"w", DType::kU8, {2, 2}};
  const Part top = cut(w, "abcd", Box{{0, 0}, {1, 2}});
  const Part bottom = cut(w, "abcd", FlatRange{2, 2});
};

TEST(Layout, AlignsEveryItemAndNamesPartsApart) {
  const TensorSpec own{"own", DType::kU16, {1}, Section::kState, {}, PerRank{3}};
  const TensorSpec matrix{"m", DType::kF32, {4, 2}};
  const ShardLayout layout = lay_out_shard(Section::kModel, 2, 12,
                                           {{{"flag", DType::kBool, {3}}, FlatRange{0, 3}},
                                            {own, Box{{0}, {1}}},
                                            {matrix, Box{{1, 0}, {1, 1}}},
                                            {matrix, FlatRange{6, 2}},
                                            {{"step", DType::kI64, {}}, Box{}}});
  EXPECT_EQ(layout.path_in_folder, "model-00002-of-00012.safetensors");
  const std::uint64_t at = layout.header.size();
  EXPECT_EQ(at % 64, 0);
  EXPECT_THAT(layout.offsets, ElementsAre(at + 22, at + 20, at + 8, at + 12, at));
  const std::string file = layout.header + std::string(25, '\0');
  EXPECT_EQ(layout.size, file.size());
  const SafetensorsHeader header = read_safetensors_header(MemorySource(bytes_of(file)), "it");
  std::vector<std::string> names;
  names.reserve(header.tensors.size());
  for (const auto& tensor : header.tensors) names.push_back(tensor.name);
  EXPECT_THAT(names, ElementsAre("step", "__stepwell__/shared/[1:2,0:1]/m",
                                 "__stepwell__/shared/flat[6:8]/m", "__stepwell__/rank3/whole/own",
                                 "flag"));
  EXPECT_EQ(header.metadata, (Settings{{"format", "pt"}}));
}

TEST(Layout, RefusesWhatTheFormatCannotHold) {
  const auto refused = [](const std::vector<ShardItem>& items, std::string_view words) {
    return throws(ErrorCode::kInvalid, {words},
                  [&] { return lay_out_shard(Section::kModel, 1, 1, items); });
  };
  const auto scalar = [](const std::string& name) { return ShardItem{{name}, Box{}}; };
  EXPECT_TRUE(refused({scalar("__metadata__")}, "reserves"));
  EXPECT_TRUE(refused({scalar("__stepwell__/rank0/whole/x")}, "reserves"));
  EXPECT_TRUE(refused({scalar("")}, "cannot name"));
  EXPECT_TRUE(refused({scalar("\xff")}, "UTF-8"));
  EXPECT_TRUE(refused({scalar("x"), scalar("x")}, "twice"));
  EXPECT_TRUE(refused({{{"x", DType::kF4, {3}}, FlatRange{0, 3}}}, "whole bytes"));
  EXPECT_TRUE(refused({{{"x", DType::kF6E2M3, {8}}, FlatRange{2, 4}}}, "splits a byte"));
  EXPECT_TRUE(refused({{{"x", DType::kU8, {3}}, FlatRange{2, 2}}}, "lies outside"));
}

TEST(Names, SideFilesCannotTakeStepwellsOwn) {
  for (const char* own : {"manifest.json", "model.safetensors", "model.safetensors.index.json",
                          "model-00001-of-100000.safetensors", "tables/pieces-00001.json",
                          "state/state-00001-of-00002.safetensors"}) {
    EXPECT_TRUE(is_checkpoint_file(own)) << own;
    EXPECT_TRUE(throws(ErrorCode::kInvalid, {"side file"}, [&] { check_side_file_name(own); }));
  }
  for (const char* bad : {"", "..", "a/b", "a\\b", "a\n", "State", "MANIFEST.json", "\xff"}) {
    EXPECT_TRUE(throws(ErrorCode::kInvalid, {"side file"}, [&] { check_side_file_name(bad); }));
  }
  for (const char* other : {"config.json", ".gitattributes", "model-1-of-2.safetensors",
                            "manifest.json.bak", "adapter_model.safetensors"}) {
    EXPECT_FALSE(is_checkpoint_file(other)) << other;
    EXPECT_NO_THROW(check_side_file_name(other));
  }
}

TEST_F(Sealing, PublishesFilesMetadataAndMetrics) {
  const CheckpointExtras extras{{{"note", "a \"b\"\n"}, {"raw", std::string("\xff\0", 2)}},
                                {{"loss", 0.1}, {"norm", std::nan("")}},
                                {{"config.json", "{}"}, {"empty", ""}}};
  const auto published = save({{whole(w, "abcd")}, {}}, extras);
  std::uint64_t bytes = 0;
  for (const ListItem& item : store->list("", {.recursive = true})) bytes += item.size;
  EXPECT_EQ(published.bytes, bytes);
  EXPECT_EQ(published.ranks, 2);
  EXPECT_THAT(published.side_files, ElementsAre("config.json", "empty"));
  EXPECT_THAT(published.uses, IsEmpty());
  EXPECT_THAT(files_in(published.id.folder()),
              ElementsAre("config.json", "empty", "manifest.json",
                          "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors",
                          "model.safetensors.index.json", "state/state-00001-of-00002.safetensors",
                          "state/state-00002-of-00002.safetensors"));
  CheckpointReader reader = open(published);
  verify_all(reader);
  EXPECT_EQ(reader.manifest().run_id, "run-id");
  EXPECT_EQ(reader.manifest().metadata, extras.metadata);
  EXPECT_EQ(reader.manifest().metrics.at("loss"), 0.1);
  EXPECT_TRUE(std::isnan(published.metrics.at("norm")));
}

TEST_F(Sealing, NothingLetsALoaderMistakePartsForTheModel) {
  EXPECT_THAT(files_in(save({{top, bottom}}).id.folder()),
              ElementsAre("manifest.json", "model-00001-of-00001.safetensors",
                          "state/state-00001-of-00001.safetensors"));
}

TEST_F(Sealing, RefusesReportsThatDoNotFitTogether) {
  const auto refused = [&](const std::vector<std::vector<Part>>& ranks, std::string_view words) {
    return throws(ErrorCode::kInvalid, {words}, [&] { return save(ranks); });
  };
  EXPECT_TRUE(refused({{top}, {}}, "tensor 'w' (shape [2, 2]) leave a gap at element [1, 0]"));
  EXPECT_TRUE(refused({{whole(w, "abcd")}, {bottom}}, "overlap at element [1, 0]"));
  EXPECT_TRUE(refused({{top}, {top}}, "overlap at element [0, 0]"));
  EXPECT_TRUE(refused({{top}, {cut({"w", DType::kI8, {2, 2}}, "abcd", bottom.region)}},
                      "rank 0 has tensor 'w' as U8 [2, 2] in the model, but rank 1 as I8"));
  EXPECT_TRUE(refused({{top, bottom}, {whole({"v", DType::kU8, {}, Section::kModel, {"w"}}, "x")}},
                      "'w' is used twice"));
  SealRequest request = write_ranks(*store, next_id(), {{}});
  const auto seal = [&] { return seal_checkpoint(*store, env, request); };
  request.id = next_id();
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"rank 0 is for"}, seal));
  request.reports[0] = "";
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"report of rank 0"}, seal));
  EXPECT_THAT(files_in(""), Not(Contains(testing::EndsWith(".json"))));
}

TEST_F(Sealing, TwoWritersAtOnceAgreeOnEveryByte) {
  for (int round = 0; round < 10; ++round) {
    const SealRequest request = write_ranks(*store, next_id(), {{whole(w, "abcd")}, {}});
    const auto seal_as = [&](int writer) {
      SealRequest own = request;
      own.writer = writer;
      return seal_checkpoint(*open_store(store->url(""), env), env, own);
    };
    auto other = std::async(std::launch::async, seal_as, 1);
    const entry::Publish first = seal_as(0);
    const entry::Publish second = other.get();
    EXPECT_EQ(first.manifest_hash, second.manifest_hash);
    EXPECT_EQ(second.writer, 1);
    CheckpointReader reader = open(first);
    verify_all(reader);
  }
}

TEST_F(Sealing, ASecondWriterChecksAndSyncsWhatTheFirstOneMade) {
  const SealRequest request = write_ranks(*store, next_id(), {{top}, {bottom}});
  const auto seal = [&] { return seal_checkpoint(*store, env, request); };
  const std::string hash = seal().manifest_hash;
  std::vector<std::string> calls;
  store->on_call = [&](auto call, auto key) { calls.push_back(fmt::format("{} {}", call, key)); };
  store->lag = std::chrono::seconds(65);
  const Instant visible = env.clock->now() + store->lag;
  store->looks_absent = [&](auto key) {
    return key.ends_with(".json") && env.clock->now() < visible;
  };
  EXPECT_EQ(seal().manifest_hash, hash);
  EXPECT_THAT(calls, ElementsAre("sync " + request.id.folder()));
  flip_bit(request.id.folder() + "/manifest.json", 70);
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {"manifest.json", "other content"}, seal));
}

TEST_F(Sealing, OutwaitsStaleAbsenceButNamesAShardThatIsReallyWrong) {
  store->lag = std::chrono::seconds(65);
  for (const std::size_t ranks : {2, 10}) {  // asked for one by one, and listed
    const SealRequest request =
        write_ranks(*store, next_id(), std::vector<std::vector<Part>>(ranks));
    const auto seal = [&] { return seal_checkpoint(*store, env, request); };
    const std::string key =
        fmt::format("{}/model-00002-of-{:05}.safetensors", request.id.folder(), ranks);
    const std::string good = *store->read(key, kKiB);
    store->put(key, "short");
    EXPECT_TRUE(throws(ErrorCode::kStorage, {"rank 1 wrote 64 bytes", key, "finds 5 bytes"}, seal));
    store->remove({key});
    EXPECT_TRUE(throws(ErrorCode::kStorage, {key, "missing"}, seal));
    EXPECT_EQ(store->size(request.id.folder() + "/manifest.json"), std::nullopt);

    store->put(key, good);
    const Instant visible = env.clock->now() + store->lag;
    store->looks_absent = [this, visible](auto) { return env.clock->now() < visible; };
    EXPECT_NO_THROW(seal());
    EXPECT_EQ(env.clock->now(), visible);
  }
}

TEST_F(Sealing, ARankWhoseWriteFailsRemovesItsOwnFilesOnly) {
  store->on_call = [](auto, std::string_view key) {
    if (key.ends_with("state-00002-of-00002.safetensors")) throw Error(ErrorCode::kNoSpace, "full");
  };
  const CheckpointId id = next_id();
  EXPECT_TRUE(throws(ErrorCode::kNoSpace, {"full"},
                     [&] { return write_ranks(*store, id, {{top}, {bottom}}); }));
  EXPECT_THAT(files_in(id.folder()), ElementsAre("model-00001-of-00002.safetensors",
                                                 "state/state-00001-of-00002.safetensors"));
}

TEST_F(Sealing, BadExtrasAreRefusedBeforeAnythingIsWritten) {
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"../x"},
                     [&] { return save({{}}, {.side_files = {{"../x", ""}}}); }));
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"UTF-8"},
                     [&] { return save({{}}, {.metadata = {{"\xff", ""}}}); }));
  EXPECT_THAT(files_in(""), IsEmpty());
}

TEST_F(Sealing, ACheckpointCanUseAnEarlierOnesFile) {
  const Manifest earlier = open(save({{whole(w, "abcd")}})).manifest();
  const Manifest part{.id = next_id(), .files = {earlier.files[0]}, .tensors = earlier.tensors};
  const auto published = seal_checkpoint(*store, env, {"run-id", part.id, {encode_report(part)}});
  EXPECT_THAT(published.uses, ElementsAre(earlier.id.folder() + "/model.safetensors"));
  EXPECT_THAT(files_in(part.id.folder()), ElementsAre("manifest.json"));
  CheckpointReader reader = open(published);
  EXPECT_EQ(read_all(reader, w), "abcd");
}

TEST_F(Sealing, ManyPiecesMoveIntoAHashedTable) {
  const TensorSpec spec{"grid", DType::kU8, {130, 130}};
  const std::string bytes = random_bytes(130 * 130, 1);
  std::vector<Part> parts;
  parts.reserve(bytes.size());
  for (std::int64_t i = 0; i < std::ssize(bytes); ++i) {
    parts.push_back({spec, Box{{i % 130, i / 130}, {1, 1}}, {bytes[i % 130 * 130 + i / 130]}});
  }
  const auto published = save({parts});
  CheckpointReader reader = open(published);
  EXPECT_LT(reader.manifest_text().size(), 2 * kKiB);
  EXPECT_EQ(read_all(reader, spec), bytes);
  flip_bit(published.id.folder() + "/tables/pieces-00001.json", 30);
  EXPECT_TRUE(
      throws(ErrorCode::kDamaged, {"pieces-00001.json", "altered"}, [&] { open(published); }));
}

}  // namespace
}  // namespace stepwell::test
