// The parts of the object stores that need no server. Nothing here opens a connection.
#include <atomic>
#include <boost/crc.hpp>
#include <random>

#include "base/parallel.h"
#include "storage/stores/cloud/bucket_store.h"
#include "storage/stores/cloud/credential.h"
#include "storage/stores/cloud/crypto.h"
#include "storage/stores/cloud/s3/credential_process.h"
#include "storage/stores/cloud/s3/multipart.h"
#include "tests/support/helpers.h"

namespace stepwell::cloud {
namespace {

using namespace std::chrono_literals;
using test::throws;
using testing::ElementsAre;
using testing::HasSubstr;

class ManualClock final : public Clock {
 public:
  [[nodiscard]] Instant now() const override { return Instant() + elapsed; }
  [[nodiscard]] std::int64_t unix_ms() const override { return elapsed / 1ms; }
  void sleep(Duration duration) const override { elapsed += duration; }

  mutable Duration elapsed{};
};

class Cloud : public testing::Test {
 protected:
  Env env() {
    return {clock, [this] { return random(); },
            Logger([this](LogLevel, std::string_view text) { warnings.emplace_back(text); })};
  }

  // Where a request for the object "a b" would go.
  std::string s3_url(const std::string& bucket, Fields values) {
    values["HOME"] = home.path();
    const Variables variables(std::move(values));
    return S3Client(session, bucket, AwsConfig(variables)).address("a b").text();
  }

  std::shared_ptr<ManualClock> clock = std::make_shared<ManualClock>();
  std::mt19937_64 random{1};
  std::vector<std::string> warnings;
  Session session{env(), Variables({}), "", ""};
  Call call{session, *clock, "read it"};
  test::TempFolder home;
};

TEST_F(Cloud, Crc32cHasTheKnownValueInAnyPieces) {
  EXPECT_EQ(crc32c(bytes_of("123456789")), 0xE3069283);
  EXPECT_EQ(crc32c_text(0xE3069283), "4waSgw==");
  std::string text;
  for (int size = 0; size < 5000; ++size, text += static_cast<char>(random())) {
    const Bytes bytes = bytes_of(text);
    const std::size_t cut = random() % (bytes.size() + 1);
    boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> portable;
    portable.process_bytes(bytes.data(), bytes.size());
    EXPECT_EQ(crc32c(bytes.subspan(cut), crc32c(bytes.first(cut))), portable.checksum());
  }
}

TEST_F(Cloud, ExpiryTimesAreReadInAnyZone) {
  for (const char* text : {"2026-03-01T14:05:09Z", "2026-03-01T14:05:09.123456+00:00",
                           "2026-03-01T09:05:09-05:00", "2026-03-01 19:35:09+0530"}) {
    EXPECT_EQ(parse_iso_time(text), 1'772'373'909'000) << text;
  }
  EXPECT_EQ(parse_iso_time("tomorrow"), std::nullopt);
}

TEST_F(Cloud, QuotedTextIsOneShortLineWithoutSecrets) {
  EXPECT_EQ(quotable("proxy\n http://me:p@ss@host/a@b failed.", {}),
            "proxy http://[hidden]@host/a@b failed");
  const std::string secret = "0123456789abcdefghijklmnopqrstuvwxyz";
  EXPECT_EQ(quotable("bad " + secret.substr(5, 20) + "!", {secret}), "bad [hidden]!");
  EXPECT_EQ(quotable(std::string(595, '-') + secret + std::string(kMiB, '-'), {secret}),
            std::string(595, '-') + "[hidden]...");
}

TEST_F(Cloud, LocationsAreNormalisedOrRefused) {
  EXPECT_EQ(BucketPath::parse("s3", "b//x/./y z/").prefix, "x/y z/");
  EXPECT_EQ(BucketPath::parse("gs", "b/").url(""), "gs://b");
  for (const std::string& path : std::vector<std::string>{"", "/x", "b c/x", "b:9000/x", "b/../x",
                                                          "b/\xff", "b/" + std::string(900, 'x')}) {
    EXPECT_TRUE(
        throws(ErrorCode::kInvalid, {"s3://"}, [&] { return BucketPath::parse("s3", path); }));
  }
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"cannot hold credentials"},
                     [] { return BucketPath::parse("s3", "id:se/cret@b/x"); }));
}

TEST_F(Cloud, S3AddressesFollowTheRegionTheEndpointAndTheBucketsName) {
  EXPECT_EQ(s3_url("b", {}), "https://b.s3.us-east-1.amazonaws.com/a%20b");
  EXPECT_EQ(s3_url("b.c", {{"AWS_DEFAULT_REGION", "cn-north-1"}}),
            "https://s3.cn-north-1.amazonaws.com.cn/b.c/a%20b");
  EXPECT_EQ(s3_url("b", {{"AWS_ENDPOINT_URL", "http://all"},
                         {"AWS_ENDPOINT_URL_S3", "HTTPS://Own:443/base/"}}),
            "https://own/base/b/a%20b");
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"AWS_ENDPOINT_URL", "https://"},
                     [&] { return s3_url("b", {{"AWS_ENDPOINT_URL", "host:9000"}}); }));
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"no AWS region"},
                     [&] { return s3_url("b", {{"AWS_REGION", "evil.example/"}}); }));
  EXPECT_TRUE(throws(ErrorCode::kUnsupported, {"gs://"}, [&] {
    return s3_url("b", {{"AWS_ENDPOINT_URL", "https://storage.googleapis.com"}});
  }));
}

TEST_F(Cloud, ConfigFilesNestByIndentation) {
  const IniSections sections = parse_aws_ini(
      "[ profile  \"a b\" ]\r  s3 =\r    addressing_style = virtual\r  Key: a#b=c ; note\r",
      "file");
  EXPECT_EQ(sections.at("profile a b"),
            (Fields{{"s3", ""}, {"s3.addressing_style", "virtual"}, {"key", "a#b=c"}}));
}

TEST_F(Cloud, CommandsSplitAsInAShellButExpandNothing) {
  EXPECT_THAT(split_command(R"( "/my dir/x"  a\ b '$HOME \' "" "q\"\n" *)"),
              ElementsAre("/my dir/x", "a b", "$HOME \\", "", "q\"\\n", "*"));
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"quote"}, [] { return split_command("x 'y"); }));
}

TEST_F(Cloud, PartsFitTheLimitsOfS3AtEverySize) {
  for (std::uint64_t total = 1; total <= 40'000 * kGiB; total += total / 3 + 1) {
    const std::uint64_t part = part_size_for(total);
    EXPECT_TRUE(part >= 5 * kMiB && part <= 5 * kGiB && divide_up(total, part) <= 10'000) << total;
  }
}

// Each byte is the number of the MiB that it lies in.
class CountingSource final : public ByteSource {
 public:
  [[nodiscard]] std::uint64_t size() const override { return kGiB; }
  void read_at(std::uint64_t offset, MutableBytes out) const override {
    reads.push_back(out.size() / kMiB);
    for (std::size_t i = 0; i < out.size(); i += kMiB) out[i] = std::byte((offset + i) / kMiB);
  }
  mutable std::vector<std::uint64_t> reads;
};

TEST_F(Cloud, APartLargerThanAWindowIsReadInWindows) {
  const CountingSource source;
  Payload body(source, 3 * kMiB, 40 * kMiB, session.windows, *clock);
  std::vector<int> firsts;
  body.scan([&](Bytes piece) { firsts.push_back(std::to_integer<int>(piece[0])); });
  EXPECT_THAT(firsts, ElementsAre(3, 19, 35));
  EXPECT_EQ(body.from(33 * kMiB)[0], std::byte{36});
  EXPECT_EQ(body.from(kMiB)[0], std::byte{4});
  EXPECT_THAT(source.reads, ElementsAre(16, 16, 8, 16));
}

TEST_F(Cloud, ASourceInMemoryIsNotCopied) {
  const std::string text = "abcdef";
  const MemorySource source(bytes_of(text));
  EXPECT_EQ(Payload(source, 2, 3, session.windows, *clock).from(1).data(), source.data() + 3);
}

TEST_F(Cloud, OneFailureEndsTheOtherTasksWaits) {
  const Env real = Env::system();
  std::atomic<int> started = 0;
  EXPECT_TRUE(throws(ErrorCode::kDenied, {"first"}, [&] {
    run_in_parallel(*real.clock, 100, 4, [&](std::uint64_t, const Clock& own) {
      if (++started == 4) throw Error(ErrorCode::kDenied, "first");
      own.sleep(1h);
    });
  }));
  EXPECT_EQ(started, 4);
}

TEST_F(Cloud, PausesGrowWithJitterAndEndByTheDeadline) {
  std::vector<Duration> pauses;
  EXPECT_TRUE(
      throws(ErrorCode::kStorage, {"cannot read it: busy", "STEPWELL_STORAGE_TIMEOUT"}, [&] {
        while (true) {
          const Duration before = clock->elapsed;
          call.back_off({.status = 503}, "busy");
          pauses.push_back(clock->elapsed - before);
        }
      }));
  EXPECT_LE(pauses.front(), 50ms);
  EXPECT_TRUE(pauses.back() >= 5s && pauses.back() <= 10s);
  EXPECT_NE(pauses.back(), pauses[pauses.size() - 2]);
  EXPECT_TRUE(clock->elapsed > 110s && clock->elapsed <= 120s);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("cannot read it yet: busy")));
}

TEST_F(Cloud, ABadTimeoutIsRefusedByName) {
  for (const char* text : {"soon", "0"}) {
    EXPECT_TRUE(throws(ErrorCode::kInvalid, {"STEPWELL_STORAGE_TIMEOUT"}, [&] {
      const Session bad(env(), Variables(Fields{{"STEPWELL_STORAGE_TIMEOUT", text}}), "", "");
    }));
  }
}

TEST_F(Cloud, ACredentialIsRenewedEarlyAndOutlivesItsSourceUntilItExpires) {
  int fetches = 0;
  bool is_down = false;
  CredentialCache cache([&](const Call&, bool) {
    ++fetches;
    if (is_down) throw Error(ErrorCode::kStorage, "the source is down");
    return Credential{.token = std::to_string(fetches),
                      .expires_unix_ms = session.server_unix_ms() + 3'600'000};
  });
  const auto token_after = [&](Duration wait) {
    clock->sleep(wait);
    return cache.get(call).token;
  };
  EXPECT_EQ(token_after(0s), "1");
  EXPECT_EQ(token_after(54min), "1");
  EXPECT_EQ(token_after(2min), "2");
  is_down = true;
  EXPECT_EQ(token_after(56min), "2");
  EXPECT_EQ(token_after(1s), "2");
  EXPECT_EQ(fetches, 3);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("the source is down")));
  EXPECT_TRUE(throws(ErrorCode::kStorage, {"is down"}, [&] { return token_after(5min); }));
}

}  // namespace
}  // namespace stepwell::cloud
