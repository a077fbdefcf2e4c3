// What every Store must do. It runs on a temporary folder, and also below the URL in
// STEPWELL_TEST_STORE when that is set.
#include <fmt/core.h>

#include <algorithm>
#include <future>
#include <latch>
#include <random>

#include "base/hash.h"
#include "base/machine.h"
#include "base/page_buffer.h"
#include "storage/stores/store.h"
#include "tests/support/helpers.h"

namespace stepwell {
namespace {

using test::throws;
using testing::ElementsAre;
using testing::IsEmpty;

// Hides that its bytes lie in memory, as a file or a download does.
class StreamedSource final : public ByteSource {
 public:
  explicit StreamedSource(Bytes bytes) : inner_(bytes) {}
  [[nodiscard]] std::uint64_t size() const override { return inner_.size(); }
  void read_at(std::uint64_t offset, MutableBytes out) const override {
    inner_.read_at(offset, out);
  }

 private:
  MemorySource inner_;
};

PageBuffer random_pages(std::size_t size) {
  PageBuffer buffer(size);
  std::uint64_t state = size;
  std::byte* bytes = buffer.bytes().data();
  for (std::size_t i = 0; i < size; i += 61) {
    state = state * 6364136223846793005 + 1442695040888963407;
    bytes[i] = static_cast<std::byte>(state >> 56);
  }
  return buffer;
}

// Starts `count` threads together and returns what each gave.
template <typename Action>
auto race(int count, const Action& action) {
  std::latch ready(count);
  std::vector<std::future<decltype(action(0))>> futures;
  futures.reserve(count);
  for (int i = 0; i < count; ++i) {
    futures.push_back(std::async(std::launch::async, [&, i] {
      ready.arrive_and_wait();
      return action(i);
    }));
  }
  for (auto& future : futures) future.wait();
  std::vector<decltype(action(0))> results;
  results.reserve(count);
  for (auto& future : futures) results.push_back(future.get());
  return results;
}

// The parameter is a URL, or empty for a temporary folder.
class StoreContract : public testing::TestWithParam<std::string> {
 protected:
  StoreContract()
      : location(fmt::format("{}/contract {}/run",
                             GetParam().empty() ? folder.path().string() : GetParam(),
                             env.random_hex(12))),
        store(open_store(location, env)) {}

  void TearDown() override {
    store->remove(names("", {.recursive = true}));
    store->tidy("");
  }

  std::vector<std::string> names(std::string_view in, const ListOptions& options = {}) {
    std::vector<std::string> found;
    for (const ListItem& item : store->list(in, options)) {
      found.push_back(item.name + (item.is_folder ? "/" : ""));
    }
    return found;
  }

  void create_all(const std::vector<std::string>& keys) {
    for (const std::string& key : keys) ASSERT_EQ(store->create(key, key), Store::Created::kYes);
  }

  void expect_holds(const std::string& key, Bytes expected) {
    const auto source = store->open(key);
    ASSERT_NE(source, nullptr);
    ASSERT_EQ(source->size(), expected.size());
    EXPECT_EQ(store->size(key), expected.size());
    const PageBuffer got(expected.size());
    source->read_at(0, got.bytes());
    EXPECT_EQ(hash_bytes(got.bytes()), hash_bytes(expected)) << key;
  }

  Env env = Env::system();
  test::TempFolder folder;
  std::string location;
  std::shared_ptr<Store> store;
};

TEST_P(StoreContract, ADuplicateOutlivesItsSource) {
  const PageBuffer content = random_pages(17 * kMiB);
  EXPECT_EQ(store->version("a b/file+1"), std::nullopt);
  EXPECT_FALSE(store->duplicate("a b/file+1", "c/d/file"));
  store->write("a b/file+1", MemorySource(content.bytes()));
  ASSERT_TRUE(store->duplicate("a b/file+1", "c/d/file"));
  const auto version = store->version("a b/file+1");
  ASSERT_TRUE(version);
  EXPECT_EQ(store->version("a b/file+1"), version);

  store->write("a b/file+1", MemorySource(content.bytes().first(kMiB)));
  EXPECT_NE(store->version("a b/file+1"), version);
  store->remove({"a b/file+1"});
  expect_holds("c/d/file", content.bytes());
}

TEST_P(StoreContract, AnUntouchedLocationIsEmpty) {
  EXPECT_EQ(store->read("log/1.json", kKiB), std::nullopt);
  EXPECT_EQ(store->size("log/1.json"), std::nullopt);
  EXPECT_EQ(store->open("log/1.json"), nullptr);
  store->remove({"log/1.json"});
  store->remove({});
  store->tidy("steps/a");
  store->sync("log");
  EXPECT_THAT(names(""), IsEmpty());
  EXPECT_THAT(names("log", {.recursive = true}), IsEmpty());
}

TEST_P(StoreContract, UrlsExtendTheLocation) {
  EXPECT_EQ(store->url(""), location);
  EXPECT_EQ(store->url("log/1.json"), location + "/log/1.json");
}

TEST_P(StoreContract, CreateNeverReplaces) {
  EXPECT_EQ(store->create("log/1.json", "first"), Store::Created::kYes);
  EXPECT_EQ(store->create("log/1.json", "second"), Store::Created::kAlreadyExists);
  EXPECT_EQ(store->create("log/1.json", "first"), Store::Created::kAlreadyExists);
  EXPECT_EQ(store->read("log/1.json", kKiB), "first");
  store->remove({"log/1.json"});
  EXPECT_EQ(store->create("log/1.json", "third"), Store::Created::kYes);
  EXPECT_EQ(store->read("log/1.json", kKiB), "third");
}

TEST_P(StoreContract, OneOfManyRacingCreatorsWinsAndAllSeeItsContent) {
  for (int round = 0; round < 8; ++round) {
    const std::string key = fmt::format("round-{}/entry", round);
    const auto content = [](int racer) {
      return std::string(5000, static_cast<char>('a' + racer));
    };
    const auto results = race(8, [&](int racer) {
      const auto own = open_store(location, env);
      const bool won = own->create(key, content(racer)) == Store::Created::kYes;
      return std::pair(won, own->read(key, kMiB));
    });
    const auto won = [](const auto& result) { return result.first; };
    ASSERT_EQ(std::count_if(results.begin(), results.end(), won), 1);
    const auto winner = std::find_if(results.begin(), results.end(), won) - results.begin();
    for (const auto& result : results) EXPECT_EQ(result.second, content(static_cast<int>(winner)));
  }
}

TEST_P(StoreContract, PutReplaces) {
  store->put("live/owner", "a long first value");
  store->put("live/owner", "short");
  EXPECT_EQ(store->read("live/owner", kKiB), "short");
  EXPECT_THAT(names("live"), ElementsAre("owner"));
}

TEST_P(StoreContract, ContentCanBeEmptyOrAnyBytes) {
  const std::string binary("\0\xff\r\n\x1f\x8b", 6);
  for (const std::string& content : {std::string(), binary}) {
    const std::string suffix = std::to_string(content.size());
    EXPECT_EQ(store->create("created" + suffix, content), Store::Created::kYes);
    store->put("put" + suffix, content);
    store->write("written" + suffix, MemorySource(bytes_of(content)));
    for (const char* name : {"created", "put", "written"}) {
      EXPECT_EQ(store->read(name + suffix, kKiB), content);
      expect_holds(name + suffix, bytes_of(content));
    }
  }
}

TEST_P(StoreContract, ReadRefusesWhatIsLongerThanItsLimit) {
  create_all({"12345"});
  EXPECT_EQ(store->read("12345", 5), "12345");
  EXPECT_TRUE(throws(ErrorCode::kDamaged, {"12345"}, [&] { return store->read("12345", 4); }));
}

TEST_P(StoreContract, LargeObjectsComeBackFromAnyKindOfSource) {
  const PageBuffer buffer = random_pages(18 * kMiB + 77);
  const Bytes all = buffer.bytes();
  store->write("steps/a/aligned", MemorySource(all));
  store->write("steps/a/unaligned", MemorySource(all.subspan(3, 5 * kMiB)));
  store->write("steps/a/state/streamed", StreamedSource(all));
  expect_holds("steps/a/aligned", all);
  expect_holds("steps/a/unaligned", all.subspan(3, 5 * kMiB));
  expect_holds("steps/a/state/streamed", all);
}

TEST_P(StoreContract, WritingAgainReplacesWhatAnEarlierTryLeft) {
  store->write("steps/a/shard", MemorySource(bytes_of("the first try")));
  store->write("steps/a/shard", MemorySource(bytes_of("again")));
  EXPECT_EQ(store->read("steps/a/shard", kKiB), "again");
}

TEST_P(StoreContract, ThreadsReadAnyRangesOfOneSource) {
  const PageBuffer buffer = random_pages(3 * kMiB);
  store->write("shard", MemorySource(buffer.bytes()));
  const auto source = store->open("shard");
  EXPECT_EQ(source->preferred_read_size() % kMiB, 0);
  const auto matches = race(4, [&](int seed) {
    std::mt19937 random(seed);
    int matched = 0;
    for (int i = 0; i < 5; ++i) {
      const std::size_t offset = random() % source->size();
      std::string got(random() % (source->size() - offset + 1), '\0');
      source->read_at(offset, std::as_writable_bytes(std::span(got)));
      matched += got == text_of(buffer.bytes().subspan(offset, got.size())) ? 1 : 0;
    }
    return matched;
  });
  EXPECT_THAT(matches, testing::Each(5));
}

TEST_P(StoreContract, ListsInOrderFromANameUpToALimit) {
  create_all({"d/c", "d/a", "d/b/y", "d/b/x/deep", "d/e", "d2/other", "top"});
  EXPECT_THAT(names(""), ElementsAre("d/", "d2/", "top"));
  EXPECT_THAT(names("d"), ElementsAre("a", "b/", "c", "e"));
  EXPECT_THAT(names("d", {.recursive = true}), ElementsAre("a", "b/x/deep", "b/y", "c", "e"));
  EXPECT_THAT(names("d", {.start_after = "c"}), ElementsAre("e"));
  EXPECT_THAT(names("d", {.start_after = "a", .limit = 2}), ElementsAre("b/", "c"));
  EXPECT_THAT(names("d", {.recursive = true, .start_after = "b/x/deep", .limit = 2}),
              ElementsAre("b/y", "c"));
  EXPECT_EQ(store->list("d/b", {.recursive = true}).front().size, std::string("d/b/x/deep").size());
}

TEST_P(StoreContract, AFolderIsNoObjectAndAnObjectIsNoFolder) {
  create_all({"d/a"});
  EXPECT_EQ(store->read("d", kKiB), std::nullopt);
  EXPECT_EQ(store->size("d"), std::nullopt);
  EXPECT_EQ(store->read("d/a/below", kKiB), std::nullopt);
  EXPECT_THAT(names("d/a"), IsEmpty());
}

TEST_P(StoreContract, NamesStayText) {
  const std::vector<std::string> keys{"a b+c", "q?x=1&y#z", "x%20<'\">", "ü模型.json"};
  create_all(keys);
  EXPECT_EQ(names(""), keys);
  for (const std::string& key : keys) EXPECT_EQ(store->read(key, kKiB), key);
  store->remove(keys);
  EXPECT_THAT(names(""), IsEmpty());
}

TEST_P(StoreContract, RemoveAndTidyTakeOnlyWhatTheyAreGiven) {
  create_all({"steps/a/state/x", "steps/a/y", "steps/ab/z", "steps/b/notes"});
  store->remove({"steps/a/state/x", "steps/a/absent", "steps/a/y"});
  store->tidy("steps/a");
  store->tidy("steps/b");
  EXPECT_THAT(names("steps"), ElementsAre("ab/", "b/"));
  EXPECT_THAT(names("steps", {.recursive = true}), ElementsAre("ab/z", "b/notes"));
}

TEST_P(StoreContract, KeysCannotLeaveTheLocation) {
  for (const std::string key : {"../x", "a/../../x", "/x", "a//b", "a/", ".", "a\nb", "a\\b"}) {
    const auto refused = [](const auto& call) { return throws(ErrorCode::kInvalid, {}, call); };
    EXPECT_TRUE(refused([&] { return store->create(key, ""); })) << key;
    EXPECT_TRUE(refused([&] { store->put(key, ""); })) << key;
    EXPECT_TRUE(refused([&] { store->write(key, MemorySource({})); })) << key;
    EXPECT_TRUE(refused([&] { return store->read(key, 1); })) << key;
    EXPECT_TRUE(refused([&] { return store->open(key); })) << key;
    EXPECT_TRUE(refused([&] { return store->list(key, {}); })) << key;
    EXPECT_TRUE(refused([&] { store->remove({key}); })) << key;
    EXPECT_TRUE(refused([&] { store->tidy(key); })) << key;
  }
}

TEST_P(StoreContract, ManyJobsProbeAtOnceAndLeaveNothing) {
  race(GetParam().empty() ? 100 : 16, [&](int) {
    probe_store(*open_store(location, env), env);
    return true;
  });
  EXPECT_THAT(names("", {.recursive = true}), IsEmpty());
}

std::vector<std::string> locations() {
  std::vector<std::string> all{""};
  if (auto url = environment_variable("STEPWELL_TEST_STORE")) {
    all.push_back(url->substr(0, url->find_last_not_of('/') + 1));
  }
  return all;
}

INSTANTIATE_TEST_SUITE_P(Stores, StoreContract, testing::ValuesIn(locations()),
                         [](const auto& given) { return given.param.empty() ? "Folder" : "Url"; });

}  // namespace
}  // namespace stepwell
