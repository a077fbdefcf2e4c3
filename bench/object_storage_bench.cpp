// stepwell's side of bench/object_storage.py. Each command prints one JSON object.
//
//   object_storage_bench transfer URL BYTES    one object up and down, from and into one buffer
//   object_storage_bench streamed URL BYTES    one object up, from a source that is not in memory
//   object_storage_bench fill-log URL ENTRIES  a run whose log has that many entries
//   object_storage_bench open-log URL 0        reads that log to its end
#include <algorithm>
#include <cstring>
#include <fstream>
#include <random>

#include "base/error.h"
#include "base/hash.h"
#include "base/page_buffer.h"
#include "base/parallel.h"
#include "base/text.h"
#include "storage/run/log/run_log.h"
#include "storage/run/ownership/claim.h"
#include "tests/support/memory_store.h"

namespace stepwell {
namespace {

// Not getrusage, whose figure includes the parent's memory from before exec.
std::uint64_t peak_memory() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  std::uint64_t kibibytes = 0;
  status >> kibibytes;
  STEPWELL_CHECK(kibibytes > 0);
  return kibibytes * kKiB;
}

template <typename Action>
double seconds_for(const Action& action) {
  const Instant start = std::chrono::steady_clock::now();
  action();
  return to_seconds(std::chrono::steady_clock::now() - start);
}

void transfer(Store& store, std::uint64_t size) {
  const PageBuffer buffer(size);
  const MutableBytes bytes = buffer.bytes();
  std::mt19937_64 random(size);
  for (std::size_t i = 0; i + 8 <= size; i += 8) {
    const std::uint64_t word = random();
    std::memcpy(&bytes[i], &word, 8);
  }
  const Hash sent = hash_bytes(bytes);
  const double up = seconds_for([&] { store.write("object", MemorySource(bytes)); });
  std::ranges::fill(bytes, std::byte{0});
  // In the pieces that a checkpoint's reader asks for.
  const double down = seconds_for([&] {
    const auto source = store.open("object");
    STEPWELL_CHECK(source != nullptr);
    const std::uint64_t piece = source->preferred_read_size();
    for (std::uint64_t offset = 0; offset < size; offset += piece) {
      source->read_at(offset, bytes.subspan(offset, std::min(piece, size - offset)));
    }
  });
  STEPWELL_CHECK(hash_bytes(bytes) == sent);
  store.remove({"object"});
  fmt::print(R"({{"up": {}, "down": {}, "extra_memory": {}}})", up, down, peak_memory() - size);
}

class Zeros final : public ByteSource {
 public:
  explicit Zeros(std::uint64_t size) : size_(size) {}
  [[nodiscard]] std::uint64_t size() const override { return size_; }
  void read_at(std::uint64_t /*offset*/, MutableBytes out) const override {
    std::ranges::fill(out, std::byte{0});
  }

 private:
  std::uint64_t size_;
};

void streamed(Store& store, std::uint64_t size) {
  store.write("object", Zeros(size));
  STEPWELL_CHECK(store.size("object") == size);
  store.remove({"object"});
  fmt::print(R"({{"extra_memory": {}}})", peak_memory());
}

// Appending is one entry after another, so the log is made in memory and uploaded in parallel.
void fill_log(Store& store, const Env& env, std::int64_t entries) {
  const auto memory = std::make_shared<test::MemoryStore>();
  RunLog log(memory, env);
  ClaimRequest request;
  request.claim.owner_timeout = std::chrono::hours(1);
  const std::string owner = claim_run(*memory, log, env, request).owner;
  for (std::int64_t step = 1; log.state().sequence < entries; ++step) {
    log.append(entry::Publish{.id = {step, owner, 1}, .manifest_hash = Hash().tagged()});
  }
  const std::vector<ListItem> items = memory->list("", {.recursive = true});
  run_in_parallel(*env.clock, items.size(), 8, [&](std::uint64_t index, const Clock&) {
    store.put(items[index].name, memory->read(items[index].name, kGiB).value());
  });
  fmt::print(R"({{"entries": {}}})", log.state().sequence);
}

void open_log(const std::shared_ptr<Store>& store, const Env& env) {
  const std::uint64_t before = peak_memory();
  std::int64_t entries = 0;
  const double seconds = seconds_for([&] { entries = RunLog(store, env).refresh().sequence; });
  fmt::print(R"({{"entries": {}, "seconds": {}, "mebibytes": {}}})", entries, seconds,
             static_cast<double>(peak_memory() - before) / kMiB);
}

int run(const std::vector<std::string>& words) {
  const std::int64_t number = words.size() == 3 ? parse_integer(words[2]).value_or(-1) : -1;
  if (number < 0) throw Error(ErrorCode::kInvalid, "run this through bench/object_storage.py");
  const Env env = Env::system();
  const std::shared_ptr<Store> store = open_store(words[1], env);
  if (words[0] == "transfer") {
    transfer(*store, static_cast<std::uint64_t>(number));
  } else if (words[0] == "streamed") {
    streamed(*store, static_cast<std::uint64_t>(number));
  } else if (words[0] == "fill-log") {
    fill_log(*store, env, number);
  } else if (words[0] == "open-log") {
    open_log(store, env);
  } else {
    throw make_error(ErrorCode::kInvalid, "unknown command {}", words[0]);
  }
  return 0;
}

}  // namespace
}  // namespace stepwell

int main(int argc, char** argv) {
  try {
    return stepwell::run({argv + 1, argv + argc});
  } catch (const stepwell::Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
