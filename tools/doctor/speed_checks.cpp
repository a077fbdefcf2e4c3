#include <algorithm>
#include <cstring>
#include <random>

#include "base/error.h"
#include "base/page_buffer.h"
#include "tools/doctor/store_checks.h"

namespace stepwell {
namespace {

constexpr int kLatencySamples = 11;
constexpr std::uint64_t kLargestRead = 128 * kMiB;

// Above the size from which the object stores upload in parts.
constexpr std::uint64_t kMultipartSize = 17 * kMiB;

// Any amount of bytes that do not compress. They repeat after a prime number of bytes, so a part
// that lands in the wrong place shows.
class Noise final : public ByteSource {
 public:
  Noise(std::uint64_t size, const Scratch& scratch)
      : size_(size), interruption_(scratch.interruption()), words_(divide_up(kPeriod, 8)) {
    std::ranges::generate(words_, std::mt19937_64(scratch.env().random()));
  }

  [[nodiscard]] std::uint64_t size() const override { return size_; }

  void read_at(std::uint64_t offset, MutableBytes out) const override {
    interruption_.check();
    while (!out.empty()) {
      const Bytes part = stretch(offset, out.size());
      std::memcpy(out.data(), part.data(), part.size());
      offset += part.size();
      out = out.subspan(part.size());
    }
  }

  [[nodiscard]] bool matches(std::uint64_t offset, Bytes found) const {
    while (!found.empty()) {
      const Bytes part = stretch(offset, found.size());
      if (std::memcmp(found.data(), part.data(), part.size()) != 0) return false;
      offset += part.size();
      found = found.subspan(part.size());
    }
    return true;
  }

 private:
  static constexpr std::uint64_t kPeriod = 4'194'301;

  [[nodiscard]] Bytes stretch(std::uint64_t offset, std::uint64_t most) const {
    const std::uint64_t start = offset % kPeriod;
    return std::as_bytes(std::span(words_)).subspan(start, std::min(most, kPeriod - start));
  }

  std::uint64_t size_;
  const Interruption& interruption_;
  std::vector<std::uint64_t> words_;
};

double seconds_for(const Env& env, const std::function<void()>& work) {
  const Instant began = env.clock->now();
  work();
  return std::max(to_seconds(env.clock->now() - began), 1e-9);
}

std::string test_latency(Scratch& scratch, Findings& findings) {
  std::vector<double> creates;
  std::vector<double> reads;
  const std::string content(kKiB, 'x');
  for (int sample = 0; sample < kLatencySamples; ++sample) {
    const std::string key = scratch.key(fmt::format("small-{}", sample));
    creates.push_back(
        seconds_for(scratch.env(), [&] { (void)scratch.store().create(key, content); }));
    reads.push_back(seconds_for(scratch.env(), [&] { (void)scratch.store().read(key, kKiB); }));
  }
  findings.measure("create_seconds", median(creates));
  findings.measure("read_seconds", median(reads));
  return fmt::format("a small object takes {:.2f} ms to create and {:.2f} ms to read",
                     1000 * median(creates), 1000 * median(reads));
}

struct Rates {
  double write = 0;
  double read = 0;
};

Rates round_trip(Scratch& scratch, const std::string& name, std::uint64_t size) {
  Store& store = scratch.store();
  const std::string key = scratch.key(name);
  const Noise noise(size, scratch);
  const double writing = seconds_for(scratch.env(), [&] { store.write(key, noise); });

  const auto altered = [&] {
    return make_error(ErrorCode::kUnsupported,
                      "{} did not read back as it was written; do not keep a run there",
                      store.url(key));
  };
  const std::unique_ptr<ByteSource> stored = store.open(key);
  if (!stored || stored->size() != size) throw altered();
  const PageBuffer buffer(std::min({size, stored->preferred_read_size(), kLargestRead}));
  double reading = 0;
  for (std::uint64_t offset = 0; offset < size; offset += buffer.bytes().size()) {
    scratch.interruption().check();
    const MutableBytes part = buffer.bytes().first(std::min(buffer.bytes().size(), size - offset));
    reading += seconds_for(scratch.env(), [&] { stored->read_at(offset, part); });
    if (!noise.matches(offset, part)) throw altered();
  }
  return {static_cast<double>(size) / writing, static_cast<double>(size) / reading};
}

// False if the test object would take so much that a live run's saves could fail.
bool check_free_space(Scratch& scratch, std::uint64_t size, Findings& findings) {
  std::error_code failure;
  const std::uint64_t free = std::filesystem::space(scratch.store().url(""), failure).available;
  if (failure) {
    findings.add("free space", Findings::Outcome::kWarning, "unknown: " + failure.message());
    return true;
  }
  findings.measure("free_bytes", static_cast<double>(free));
  findings.add("free space", free < kGiB ? Findings::Outcome::kWarning : Findings::Outcome::kOk,
               format_bytes(free));
  if (size <= free / 2) return true;
  findings.add(
      "throughput", Findings::Outcome::kSkipped,
      fmt::format("{} is over half of the free space; give a smaller --size", format_bytes(size)));
  return false;
}

}  // namespace

void check_speed(Scratch& scratch, std::uint64_t size, Findings& findings) {
  findings.check("latency", [&] { return test_latency(scratch, findings); });
  if (scratch.store().is_local()) {
    if (!check_free_space(scratch, size, findings)) return;
  } else {
    const bool in_parts = findings.check("multipart", [&] {
      (void)round_trip(scratch, "parts", kMultipartSize);
      return "allowed";
    });
    if (!in_parts)
      return findings.add("throughput", Findings::Outcome::kSkipped, "it needs multipart uploads");
  }
  scratch.env().log.info("writing and reading {}", format_bytes(size));
  findings.check("throughput", [&] {
    const Rates rates = round_trip(scratch, "large", size);
    findings.measure("write_bytes_per_second", rates.write);
    findings.measure("read_bytes_per_second", rates.read);
    return fmt::format("{} written at {} and read at {}", format_bytes(size),
                       format_rate(rates.write), format_rate(rates.read));
  });
}

}  // namespace stepwell
