#include <cmath>

#include "base/checkpoint_id.h"
#include "base/hash.h"
#include "base/hash_kernel.h"
#include "base/json.h"
#include "base/text.h"
#include "base/text_file.h"
#include "tests/support/helpers.h"

namespace stepwell {
namespace {

using namespace std::chrono_literals;
using test::throws;

TEST(Duration, ReadsWhatPeopleWrite) {
  EXPECT_EQ(parse_duration("250 ms"), 250ms);
  EXPECT_EQ(parse_duration(" 30S "), 30s);
  EXPECT_EQ(parse_duration("10 Minutes"), 10min);
  EXPECT_EQ(parse_duration("1h30m"), 90min);
  EXPECT_EQ(parse_duration("0.3"), 300ms);
  for (const char* bad :
       {"", "soon", "-1 s", "1,5 s", "5 steps", "1h 30", "nan", "inf", "1e30 d"}) {
    EXPECT_TRUE(throws(ErrorCode::kInvalid, {"10 min"}, [&] { return parse_duration(bad); }))
        << bad;
  }
}

TEST(Text, ReadsSizes) {
  EXPECT_EQ(parse_bytes("4096"), 4096);
  EXPECT_EQ(parse_bytes("12 B"), 12);
  EXPECT_EQ(parse_bytes(" 512 mib "), 536'870'912);
  EXPECT_EQ(parse_bytes("2G"), 2'147'483'648);
  EXPECT_EQ(parse_bytes("1.5GB"), 1'500'000'000);
  for (const char* bad : {"", "GiB", "-1 MB", "1,5 GB", "3 ib", "2 gigs", "nan", "1e30 T"}) {
    EXPECT_TRUE(throws(ErrorCode::kInvalid, {"512 MiB"}, [&] { return parse_bytes(bad); })) << bad;
  }
}

TEST(Text, CannotDriveATerminal) {
  EXPECT_EQ(printable("a\x1b[2J\r\n\xc3\xa9"), "a\\x1b[2J\\x0d\n\xc3\xa9");
  EXPECT_EQ(printable("\xc2\x9b\xff"), "\\xc2\\x9b\\xff");
  EXPECT_FALSE(is_utf8("\xed\xa0\x80"));
}

TEST(Text, ListsRanksAsRanges) {
  EXPECT_EQ(format_ranks({2}), "rank 2");
  EXPECT_EQ(format_ranks({0, 1, 2, 5, 7, 8}), "ranks 0-2, 5, 7-8");
}

TEST(Hash, IsXxh3OnEveryCodePath) {
  EXPECT_EQ(hash_text("").hex(), "99aa06d3014798d86001c324468d497f");
  const std::string text(100'001, 'x');
  Hash baseline;
  const HashPiece whole{text.data(), text.size()};
  xxh3_baseline(&whole, 1, &baseline.high, &baseline.low);
  EXPECT_EQ(hash_text(text), baseline);
  for (const std::size_t cut : {0, 1, 255, 1025}) {
    const std::vector<HashPiece> pieces{{text.data(), cut}, {&text[cut], text.size() - cut}};
    EXPECT_EQ(hash_pieces(pieces), baseline);
  }
  EXPECT_EQ(Hash::from_hex(baseline.hex()), baseline);
}

TEST(Json, RefusesDeepNestingButNotBracketsInStrings) {
  const std::string brackets(100, '[');
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {"x nests"},
                     [&] { return parse_json(brackets, ErrorCode::kDamaged, "x"); }));
  EXPECT_TRUE(parse_json("\"\\\"" + brackets + "\"", ErrorCode::kDamaged, "x").is_string());
}

TEST(Json, KeepsMetricsThatAreNotFinite) {
  const Json json = metrics_to_json({{"a", NAN}, {"b", -INFINITY}, {"c", 0.1}});
  EXPECT_EQ(dump_json(json), R"({"a":"nan","b":"-inf","c":0.1})");
  const Metrics back = metrics_from_json(json);
  EXPECT_TRUE(std::isnan(back.at("a")));
  EXPECT_EQ(back.at("b"), -INFINITY);
}

TEST(CheckpointId, HasOneSpelling) {
  const CheckpointId id{1200, "7f3a9c1e", 1};
  EXPECT_EQ(CheckpointId::parse("000001200-7f3a9c1e-1"), id);
  for (const char* bad : {"1200-7f3a9c1e-1", "000001200-7f3a9c1e-01", "000001200-../../..-1", ""}) {
    EXPECT_FALSE(CheckpointId::parse(bad)) << bad;
  }
}

TEST(Tensor, CountsPackedAndEmptyShapes) {
  EXPECT_EQ(byte_size(DType::kF6E2M3, {2, 4}), 6);
  EXPECT_EQ(byte_size(DType::kF32, {}), 4);
  EXPECT_EQ(byte_size(DType::kF32, {0, 7}), 0);
  EXPECT_TRUE(
      throws(ErrorCode::kInvalid, {"whole bytes"}, [] { return byte_size(DType::kF4, {3}); }));
  EXPECT_TRUE(
      throws(ErrorCode::kInvalid, {"shape"}, [] { return element_count({1LL << 40, 1LL << 40}); }));
}

TEST(TextFile, DecodesEveryUnicodeFormAndLeavesOtherBytesAlone) {
  using namespace std::string_literals;
  const std::string text = "a:\xC3\xA9\xF0\x9F\x98\x80";
  const std::string little = "a\0:\0\xE9\0\x3D\xD8\0\xDE"s;
  const std::string big = "\0a\0:\0\xE9\xD8\x3D\xDE\0"s;
  for (const std::string& bytes :
       {text, "\xEF\xBB\xBF" + text, little, big, "\xFF\xFE" + little, "\xFE\xFF" + big}) {
    EXPECT_EQ(decode_text(bytes), text) << testing::PrintToString(bytes);
  }
  for (const char* empty : {"", "\xEF\xBB\xBF", "\xFF\xFE", "\xFE\xFF"}) {
    EXPECT_EQ(decode_text(empty), "");
  }
  for (const char* same : {"a", "ab", "abc", "# caf\xE9\nb"}) EXPECT_EQ(decode_text(same), same);
  const std::string with_nul = little + "\0\0"s + little;
  for (const std::string& other : {"abc\0d"s, with_nul, little.substr(0, 8)}) {
    EXPECT_EQ(decode_text(other), std::nullopt) << testing::PrintToString(other);
  }
}

}  // namespace
}  // namespace stepwell
