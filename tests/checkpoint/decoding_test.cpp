#include <fmt/core.h>

#include <cstring>
#include <random>

#include "storage/run/checkpoint/manifest_json.h"
#include "storage/run/checkpoint/safetensors.h"
#include "storage/run/checksummed_json.h"
#include "tests/support/helpers.h"

namespace stepwell::test {
namespace {

// Written out in full: manifests like this one must stay readable for good.
constexpr std::string_view kManifest =
    R"({"format":1,"requires":[],"run":"r","step":7,"ranks":2,"id":"000000007-7f3a9c1e-1",
"metadata":{"epoch":"3","raw":{"hex":"ff00"}},
"metrics":{"loss":0.5},
"files":[
{"path":"steps/000000007-7f3a9c1e-1/model.safetensors","role":"model","size":100,"hash":)"
    R"({"algorithm":"xxh3-128","block_size":1048576,"blocks":["000000000000000a000000000000000b"]}},
{"path":"steps/000000007-7f3a9c1e-1/config.json","role":"side","size":0,"hash":)"
    R"({"algorithm":"xxh3-128","block_size":64,"blocks":[]}}],
"tensors":[
{"name":"w","dtype":"F16","shape":[2,4],"section":"model","aliases":["tied"],"pieces":[)"
    R"({"file":0,"offset":64,"start":[0,0],"extent":[1,4]},{"file":0,"offset":72,"begin":4,"count":4}]},
{"name":"rng","dtype":"U8","shape":[],"section":"state",)"
    R"("per_rank":{"rank":1,"on_resize":"keep_own"},"pieces":[)"
    R"({"file":0,"offset":80,"start":[],"extent":[]}]}]})";

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  const std::size_t at = text.find(from);
  if (at == std::string_view::npos) throw std::logic_error("no " + std::string(from));
  return std::string(text).replace(at, from.size(), to);
}

Manifest decode(std::string_view object, const std::vector<EncodedManifest::Table>& tables = {}) {
  return decode_manifest(add_checksum(std::string(object)), "m.json", [&](const FileEntry& file) {
    for (const auto& table : tables) {
      if (table.file.path == file.path) return table.text;
    }
    throw Error(ErrorCode::kTimeout, "no answer");
  });
}

std::string without_checksum(const std::string& text) {
  const std::size_t first = text.find("\"format\"");
  return "{" + text.substr(first, text.size() - first - 1);
}

struct Edit {
  std::string from;
  std::string to;
  std::string words;
};

void expect_refused(ErrorCode code, const std::vector<Edit>& edits) {
  for (const Edit& edit : edits) {
    EXPECT_TRUE(throws(code, {"m.json", edit.words}, [&] {
      return decode(replaced(kManifest, edit.from, edit.to));
    })) << edit.to;
  }
}

TEST(ManifestText, DecodesAndEncodesTheSameBytes) {
  const Manifest manifest = decode(kManifest);
  EXPECT_EQ(manifest.id, (CheckpointId{7, "7f3a9c1e", 1}));
  EXPECT_EQ(manifest.metadata.at("raw"), std::string("\xff\0", 2));
  EXPECT_EQ(manifest.files[0].blocks[0], (Hash{10, 11}));
  EXPECT_EQ(manifest.tensors[0].spec,
            (TensorSpec{"w", DType::kF16, {2, 4}, Section::kModel, {"tied"}}));
  EXPECT_EQ(manifest.tensors[1].spec.per_rank, (PerRank{1, OnResize::kKeepOwn}));
  EXPECT_EQ(encode_manifest(manifest).text, add_checksum(std::string(kManifest)));
}

TEST(ManifestText, UnknownFieldsAreIgnoredAtEveryLevel) {
  std::string text(kManifest);
  for (const std::string key : {"format", "path", "algorithm", "name", "rank", "begin"}) {
    text = replaced(text, fmt::format(R"("{}")", key),
                    fmt::format(R"("later":{{"a":[1]}},"{}")", key));
  }
  EXPECT_EQ(encode_manifest(decode(text)).text, add_checksum(std::string(kManifest)));
}

TEST(ManifestText, WhatANewerVersionWroteIsUnsupportedNotDamaged) {
  expect_refused(ErrorCode::kUnsupported,
                 {{R"("format":1,"requires":[])", R"("format":3)", "format '3'"},
                  {R"("requires":[])", R"("requires":["zstd"])", "feature 'zstd'"},
                  {"xxh3-128", "blake3", "hash 'blake3'"},
                  {"F16", "F128", "type 'F128'"},
                  {"keep_own", "average", "'average'"}});
  EXPECT_TRUE(throws(ErrorCode::kUnsupported, {"blake3"},
                     [] { verify_checksum(R"({"checksum":"blake3:00","format":2})", "it"); }));
}

TEST(ManifestText, HostileContentIsDamage) {
  const std::string path = "steps/000000007-7f3a9c1e-1/model.safetensors";
  const std::string most = "9223372036854775807";
  expect_refused(ErrorCode::kDamaged,
                 {{path, "/etc/passwd", "under steps/"},
                  {path, "log/000000000001.json", "under steps/"},
                  {path, "steps/000000007-7f3a9c1e-1/../../x", "under steps/"},
                  {path, "steps/mine/x", "under steps/"},
                  {path, "steps/000000007-7f3a9c1e-1", "under steps/"},
                  {"model.safetensors", "manifest.json", "under steps/"},
                  {"model.safetensors", "config.json", "listed twice"},
                  {"config.json", "sub/config.json", "side file"},
                  {"1048576", "0", "block size"},
                  {"1048576", most, "block size"},
                  {"\"size\":100", "\"size\":" + most, "block hashes"},
                  {"\"size\":100", "\"size\":-1", "'size'"},
                  {"\"size\":100", "\"size\":1e2", "'size'"},
                  {"\"size\":100", "\"size\":80", "passes the end"},
                  {"000b\"", "00b\"", "'blocks'"},
                  {"\"offset\":64", "\"offset\":" + most, "passes the end"},
                  {"\"offset\":64", "\"offset\":18446744073709551615", "'offset'"},
                  {"\"offset\":64", "\"offset\":66", "share bytes"},
                  {"\"file\":0", "\"file\":2", "there are 2 files"},
                  {"\"file\":0", "\"file\":1", "not a shard"},
                  {R"("role":"model")", R"("role":"state")", "not a shard of its section"},
                  {"[2,4]", "[4294967296,4294967296]", "not a possible shape"},
                  {"[2,4]", "[3,4]", "gap at element [2, 0]"},
                  {"[1,4]", "[1]", "lies outside"},
                  {"[0,0]", "[" + most + ",0]", "lies outside"},
                  {"\"count\":4", "\"count\":" + most, "lies outside"},
                  {"\"begin\":4", "\"begin\":3", "overlap at element [0, 3]"},
                  {"\"begin\":4", R"("start":[],"begin":4)", "boxes or ranges"},
                  {"\"tied\"", "\"w\"", "used twice"},
                  {"\"rng\"", "\"tied\"", "used twice"},
                  {"\"rng\"", "\"__metadata__\"", "reserves"},
                  {"\"rank\":1", "\"rank\":2", "had 2 ranks"},
                  {"\"rank\":1", "\"rank\":4294967296", "'rank'"},
                  {"\"ranks\":2", "\"ranks\":0", "0 ranks"},
                  {"\"tensors\"", "\"tensor\"", "'tensors'"},
                  {"ff00", "ff0", "'hex'"},
                  {"0.5", "\"low\"", "'metrics'"},
                  {"\"3\"", std::string(100, '[') + std::string(100, ']'), "nests deeper"}});
}

TEST(ManifestText, EveryFlippedBitAndEveryTruncationIsDamage) {
  const std::string good = add_checksum(R"({"format":1})");
  const auto damaged = [](const std::string& text) {
    return throws(ErrorCode::kDamaged, {"it"}, [&] { verify_checksum(text, "it"); });
  };
  EXPECT_NO_THROW(verify_checksum(good, "it"));
  for (std::size_t bit = 0; bit < good.size() * 8; ++bit) {
    std::string bad = good;
    bad[bit / 8] = static_cast<char>(bad[bit / 8] ^ (1 << (bit % 8)));
    EXPECT_TRUE(damaged(bad)) << bad;
    EXPECT_TRUE(damaged(good.substr(0, bit / 8)));
  }
}

TEST(ManifestText, RandomEditsDecodeOrFailWithAnError) {
  const std::array<std::string_view, 10> tokens{
      "0", "9", "-1", "72057594037927936", "[]", "{}", "null", "\"\"", ",", "."};
  int decoded = 0;
  for (std::uint64_t seed = 0; seed < 3000; ++seed) {
    std::mt19937_64 random(seed);
    std::string text(kManifest);
    const std::size_t at = text.find_first_of(":[,", random() % (text.size() - 10)) + 1;
    text.replace(at, text.find_first_of(",]}", at) - at, tokens[random() % tokens.size()]);
    try {
      check_manifest(decode(text));
      ++decoded;
    } catch (const Error& error) {
      EXPECT_THAT(error.code(), testing::AnyOf(ErrorCode::kDamaged, ErrorCode::kUnsupported));
    }
  }
  EXPECT_GT(decoded, 0);
}

TEST(PieceTables, HoldSplitTensorsAndAreCheckedLikeTheManifest) {
  Manifest manifest = decode(kManifest);
  TensorEntry second = manifest.tensors[0];
  second.spec = {"v", DType::kU8, {2, 4}};
  second.pieces[0].offset = 84;
  second.pieces[1].offset = 88;
  manifest.tensors.push_back(second);
  EncodedManifest encoded = encode_manifest(manifest, 2);
  ASSERT_EQ(encoded.tables.size(), 2);
  EXPECT_THAT(encoded.text, testing::HasSubstr(R"("requires":["piece-tables"])"));
  const std::string text = without_checksum(encoded.text);
  Manifest decoded = decode(text, encoded.tables);
  decoded.files.resize(manifest.files.size());
  EXPECT_EQ(encode_manifest(decoded).text, encode_manifest(manifest).text);

  EXPECT_TRUE(throws(ErrorCode::kTimeout, {}, [&] { return decode(text); }));
  for (const Edit& edit : std::vector<Edit>{{R"("file":3,"row":0)", R"("file":2,"row":0)", "row"},
                                            {R"("file":3,"row":0)", R"("file":0,"row":0)", "row"},
                                            {R"("file":3,"row":0)", R"("file":9,"row":0)", "row"},
                                            {R"("file":3,"row":0)", R"("file":3,"row":1)", "rows"},
                                            {"/tables/", "/../../", "under steps/"}}) {
    EXPECT_TRUE(throws(ErrorCode::kDamaged, {edit.words},
                       [&] { return decode(replaced(text, edit.from, edit.to), encoded.tables); }));
  }
  encoded.tables[0].text = replaced(encoded.tables[0].text, "\"count\":4", "\"count\":2");
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {"gap"}, [&] { return decode(text, encoded.tables); }));
}

TEST(ManifestText, HoldsAHundredThousandTensors) {
  Manifest manifest = decode(kManifest);
  manifest.files[0].size = kMiB;
  for (std::uint64_t i = 0; i < 100'000; ++i) {
    manifest.tensors.push_back({{fmt::format("t{}", i)}, {{Box{}, 0, 100 + 4 * i}}});
  }
  EXPECT_EQ(decode_manifest(encode_manifest(manifest).text, "it", {}).tensors.size(), 100'002);
}

TEST(TilingAtScale, FindsOneWrongPieceAmongSixteenThousand) {
  const TensorSpec spec{"w", DType::kF32, {1 << 20, 1 << 20}};
  std::vector<Region> regions;
  regions.reserve(16384);
  for (std::int64_t i = 0; i < 16384; ++i) regions.emplace_back(Box{{0, i * 64}, {1 << 20, 64}});
  EXPECT_NO_THROW(check_tiling(spec, regions));
  std::get<Box>(regions[9000]).start[1] += 1;
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"gap at element [0, 576000]"},
                     [&] { check_tiling(spec, regions); }));
}

TEST(SafetensorsHeaders, FaultsAreNamed) {
  const std::string good = R"({"__metadata__":{"k":"v"},)"
                           R"("b":{"dtype":"U8","shape":[3],"data_offsets":[0,3]},)"
                           R"("a":{"dtype":"F4","shape":[1,2],"data_offsets":[3,4]}}  )";
  const auto read = [](const std::string& json, std::uint64_t length) {
    std::string file = "12345678" + json + "data";
    std::memcpy(file.data(), &length, 8);
    return read_safetensors_header(MemorySource(bytes_of(file)), "shard");
  };
  EXPECT_EQ(read(good, good.size()).tensors.at(1).shape, (Shape{1, 2}));
  for (const std::uint64_t length : {std::uint64_t{0}, good.size() + 5, ~std::uint64_t{0}}) {
    EXPECT_TRUE(
        throws(ErrorCode::kDamaged, {"cannot have a header"}, [&] { return read(good, length); }));
  }
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {"0 bytes"},
                     [] { return read_safetensors_header(MemorySource({}), "shard"); }));
  for (const Edit& edit : std::vector<Edit>{
           {"{", "[", "does not start"},
           {"  ", "x", "not valid JSON"},
           {"\"v\"", "1", "__metadata__"},
           {"U8", "U7", "'b' has no known dtype"},
           {"[3]", "[-3]", "no valid shape"},
           {"[3]", "[4]", "do not fit"},
           {"[0,3]", "[0]", "do not fit"},
           {"[1,2]", "[1,1]", "whole bytes"},
           {"[3,4]", "[2,3]", "'a' does not start"},
           {"[3,4]", "[4,5]", "'a' does not start"},
           {"\"a\"", "\"b\"", "'b' is listed twice"},
           {R"([1,2],"data_offsets":[3,4])", R"([4],"data_offsets":[3,5])", "4 follow"}}) {
    const std::string bad = replaced(good, edit.from, edit.to);
    EXPECT_TRUE(
        throws(ErrorCode::kDamaged, {"shard", edit.words}, [&] { return read(bad, bad.size()); }));
  }
}

}  // namespace
}  // namespace stepwell::test
