#include "worker/startup/shared_reads.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "storage/run/checkpoint/names.h"

namespace stepwell {

class SharedReads::Source final : public ByteSource {
 public:
  Source(SharedReads& reads, File& file) : reads_(reads), file_(file) {}

  [[nodiscard]] std::uint64_t size() const override { return file_.source->size(); }
  [[nodiscard]] std::uint64_t preferred_read_size() const override {
    return file_.source->preferred_read_size();
  }

  void read_at(std::uint64_t offset, MutableBytes out) const override {
    const std::uint64_t begin = offset - (offset % kChunk);
    const std::uint64_t end = std::min(round_up(offset + out.size(), kChunk), size());
    if (end - begin == out.size()) return reads_.read_chunks(file_, offset, out);
    std::vector<std::byte> chunks(end - begin);
    reads_.read_chunks(file_, begin, chunks);
    std::copy_n(chunks.data() + (offset - begin), out.size(), out.data());
  }

 private:
  SharedReads& reads_;
  File& file_;
};

std::vector<int> SharedReads::hops(int position, int count) {
  std::vector<int> distances;
  for (int distance = 1; distance < count; distance *= 2) {
    if (position - distance >= 0) distances.push_back(-distance);
    if (position + distance < count) distances.push_back(distance);
  }
  return distances;
}

void SharedReads::refuse() { throw Error(ErrorCode::kUnsupported, "a restore only reads files"); }

SharedReads::File& SharedReads::file_for(std::string_view key) {
  const std::lock_guard lock(mutex_);
  return files_[std::string(key)];
}

// Each hop of a request is shorter than the one before, so requests cannot wait in a circle.
std::unique_ptr<ByteSource> SharedReads::open(std::string_view key) {
  File& file = file_for(key);
  const std::lock_guard lock(file.mutex);
  if (!file.source) {
    const int distance = reader_of_file(key, count_) - position_;
    const auto hop = static_cast<int>(std::bit_floor(static_cast<unsigned>(std::abs(distance))));
    file.source = (distance == 0 ? store_ : peers_.at(distance < 0 ? -hop : hop))->open(key);
    if (!file.source) return nullptr;
    if (distance == 0) file.fetched.resize(divide_up(file.source->size(), kChunk));
  }
  return std::make_unique<Source>(*this, file);
}

std::optional<std::uint64_t> SharedReads::size(std::string_view key) {
  const auto source = open(key);
  return source ? std::optional(source->size()) : std::nullopt;
}

std::optional<std::string> SharedReads::read(std::string_view key, std::uint64_t limit) {
  return read_whole(*this, key, limit);
}

bool SharedReads::has_fetched(std::string_view key, std::uint64_t chunk) {
  File& file = file_for(key);
  const std::lock_guard lock(file.mutex);
  return chunk < file.fetched.size() && file.fetched[chunk];
}

void SharedReads::read_chunks(File& file, std::uint64_t offset, MutableBytes out) {
  const std::lock_guard lock(file.mutex);
  for (std::uint64_t done = 0; done < out.size();) {
    if (const Chunk chunk = kept(file, offset + done)) {
      std::memcpy(&out[done], chunk->data(), chunk->size());
      done += chunk->size();
      continue;
    }
    std::uint64_t end = done + kChunk;
    while (end < out.size() && !kept(file, offset + end)) end += kChunk;
    const MutableBytes missing = out.subspan(done, std::min(end, out.size()) - done);
    file.source->read_at(offset + done, missing);
    keep(file, offset + done, missing);
    for (; done < end; done += kChunk) {
      if (!file.fetched.empty()) file.fetched[(offset + done) / kChunk] = true;
    }
  }
}

SharedReads::Chunk SharedReads::kept(const File& file, std::uint64_t offset) {
  const std::lock_guard lock(mutex_);
  const auto found = chunks_.find({&file, offset});
  return found == chunks_.end() ? nullptr : found->second;
}

void SharedReads::keep(const File& file, std::uint64_t offset, Bytes chunks) {
  const std::lock_guard lock(mutex_);
  if (chunks.size() > capacity_ / 2) return;
  for (kept_bytes_ += chunks.size(); kept_bytes_ > capacity_; oldest_first_.pop_front()) {
    kept_bytes_ -= chunks_.extract(oldest_first_.front()).mapped()->size();
  }
  for (std::uint64_t at = 0; at < chunks.size(); at += kChunk) {
    chunks_[oldest_first_.emplace_back(&file, offset + at)] =
        std::make_shared<std::string>(text_of(chunks).substr(at, kChunk));
  }
}

void SharedReads::stop_keeping() {
  const std::lock_guard lock(mutex_);
  capacity_ = 0;
  kept_bytes_ = 0;
  chunks_.clear();
  oldest_first_.clear();
}

}  // namespace stepwell
