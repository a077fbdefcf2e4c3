// An input is one entry a line, with no checksum, and "@" for the checksum of the line before.
#include <charconv>

#include "base/error.h"
#include "storage/run/checksummed_json.h"
#include "storage/run/log/codec.h"
#include "storage/run/log/log_files.h"
#include "storage/run/log/run_log.h"
#include "storage/run/retention/plan.h"
#include "tests/fuzz/targets.h"
#include "tests/support/memory_store.h"

namespace stepwell::fuzz {
namespace {

using namespace std::chrono_literals;

std::int64_t stated_sequence(std::string_view line) {
  constexpr std::string_view kMark = R"("sequence":)";
  std::int64_t sequence = 1;
  if (const std::size_t at = line.find(kMark); at != std::string_view::npos) {
    std::from_chars(line.data() + at + kMark.size(), line.data() + line.size(), sequence);
  }
  return std::clamp<std::int64_t>(sequence, 1, kMaxSequence);
}

std::shared_ptr<Store> store_of(std::string_view input) {
  auto store = std::make_shared<test::MemoryStore>();
  std::string previous;
  while (!input.empty()) {
    std::string text(take_until('\n', input));
    const std::int64_t sequence = stated_sequence(text);
    if (const std::size_t at = text.find("\"@\""); at != std::string::npos) {
      text.replace(at + 1, 1, previous);
    }
    if (text.starts_with('{') && text.ends_with('}')) text = add_checksum(text);
    previous = stated_checksum(text);
    store->put(entry_key(sequence), text);
  }
  return store;
}

std::string line_of(std::int64_t sequence, const entry::Change& change,
                    const std::string& summary = "") {
  std::string line = encode_body({"1234", sequence, sequence == 1 ? "" : "@", "abcd", 7}, change);
  if (!summary.empty()) line.insert(line.size() - 1, R"(,"summary":)" + summary);
  return line + '\n';
}

// What a reader that opens the run by this state's summary would see must be this state.
void check_summary(const RunState& state) {
  const std::string summary = encode_summary(state);
  const std::int64_t later = state.sequence - (state.sequence % kSummaryEvery) + kSummaryEvery;
  if (later > kMaxSequence) return;
  std::string line = line_of(later, entry::Register{"name"}, summary);
  line.pop_back();
  const LogEntry entry = decode_entry(add_checksum(line), "a summary");
  STEPWELL_CHECK(encode_summary(entry.summary->state.value()) == summary);
}

void use(const RunState& state) {
  for (const char* which : {"latest", "best", "2"}) {
    accepts([&] { (void)state.select(which).metrics(); });
  }
  for (const bool passed_over : {false, true}) {
    const RetentionPlan plan = plan_retention(state, passed_over, std::nullopt);
    STEPWELL_CHECK(!state.forbids(entry::Retire{"", plan.retire}));
  }
  check_summary(state);
}

}  // namespace

bool try_log(std::string_view input) {
  RunLog log(store_of(input), quiet_env());
  if (!accepts([&] { log.refresh(); }) || !log.state().claim) return false;
  use(log.state());
  return accepts([&] { log.append(entry::Register{"one more"}); });
}

Seeds log_seeds() {
  const std::string owner = "0123abcd";
  const CheckpointId first{1, owner, 1};
  const CheckpointId second{2, owner, 1};
  const Keep keep{1, 10, Best{"loss", Best::Mode::kMin, "val"}, {"val"}, 2, 1s};
  const std::vector<entry::Change> changes{
      entry::Claim{owner, {"host"}, 2, 1s, 30s, {{"seed", "1"}}, keep, {"config.json"}},
      entry::Publish{first, "xxh3-128:0", 100, 2, 1, {{"loss", 0.5}}},
      entry::Publish{second, "xxh3-128:0", 100, 2, 0, {}, {first.folder() + "/a"}, {"b"}},
      entry::Register{"val", true},
      entry::Pin{"ab", first, "reader", 30s},
      entry::Score{"val", second, {{"loss", 0.25}}},
      entry::Resume{owner, first, {{second.str(), "damaged"}}, "1"},
      entry::Abandon{{3, owner, 2}, "the disk is full"},
      entry::Unpin{"ab", true},
      entry::Retire{owner, {second}, {{second.str(), "val"}}},
      entry::Unregister{"val"},
      entry::Finish{owner, entry::Finish::Outcome::kStopped, 3, "asked to"}};
  Seeds seeds;
  RunState state;
  std::string lines;
  std::string records;
  for (std::size_t i = 0; i + 1 < kSummaryEvery; ++i) {
    const LogRecord record{state.sequence + 1, 7, changes[i < changes.size() ? i : 3]};
    state.apply(record);
    records += (i == 0 ? "" : ",") + encode_record(record);
    if (i >= changes.size()) continue;
    seeds.push_back(lines += line_of(record.sequence, *record.change));
    seeds.push_back(line_of(kSummaryEvery, changes[3], encode_summary(state)) +
                    line_of(kSummaryEvery + 1, changes[9]));
  }
  seeds.push_back(line_of(kSummaryEvery, changes[3], R"({"after":0,"entries":[)" + records + "]}"));
  return seeds;
}

}  // namespace stepwell::fuzz
