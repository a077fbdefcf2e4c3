#include "worker/saving/snapshot.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "storage/run/checkpoint/manifest_json.h"
#include "storage/run/checkpoint/short_report.h"
#include "worker/saving/nan_scan.h"

namespace stepwell {
namespace {

// The training thread may have to wait for one such copy.
constexpr std::size_t kLongestHostCopy = kMiB;

// Other threads cannot map memory meanwhile.
constexpr std::size_t kFaultedAtOnce = 2 * kMiB;

// Retention would remove a checkpoint that lies further back than it keeps.
int copies_in_turn(const RunOptions& options) {
  const std::int64_t last = options.keep.last;
  const int copies = options.checkpoint.copies;
  return last == Keep::kAll || last > copies ? copies : static_cast<int>(last);
}

std::uint64_t room_for(const std::vector<ShardFile>& files) {
  std::uint64_t room = 0;
  for (const ShardFile& file : files) room += round_up(file.layout.size, kPageSize);
  return room;
}

// Files of frozen tensors take more headers and pages.
std::uint64_t room_to_set_apart(const std::vector<ShardFile>& files) {
  std::uint64_t room = 0;
  for (const ShardFile& file : files) {
    if (file.layout.size < FileWriter::kLeastReused) continue;
    room += round_up(file.layout.header.size(), kPageSize) +
            (2 * kPageSize * (2 + (file.layout.size / ShardPlan::kFrozenFileBytes)));
  }
  return room;
}

}  // namespace

Snapshot::Snapshot(const TrackedState& state, const Duties& duties, int rank, int ranks,
                   const RunOptions& options, Logger log, Buffer buffer)
    : state_(state),
      rank_(rank),
      ranks_(ranks),
      options_(options.checkpoint),
      log_(std::move(log)),
      lent_(buffer == Buffer::kLent),
      reader_(options.timeouts.save),
      writer_(copies_in_turn(options), log_) {
  retarget(duties);
}

std::uint64_t Snapshot::size() const { return room_for(files_); }

void Snapshot::retarget(const Duties& duties) {
  plan_.emplace(state_.all(), duties, ranks_, options_.shards);
  tabled_ = plan_->tabled();
  tiled_.reset();
  plan_files();
}

void Snapshot::plan_files() {
  // When shares go round, each comes to this rank in time, and the buffer must not grow in a pause.
  std::uint64_t needed = 0;
  std::uint64_t room = 0;
  const auto plan_for = [&](std::size_t slot) {
    files_ = plan_->files(slot, frozen_);
    needed = std::max(needed, room_for(files_));
    room = std::max(room, room_for(files_) + room_to_set_apart(files_));
  };
  for (std::size_t slot = 0; plan_->goes_round() && slot < plan_->shares(); ++slot) plan_for(slot);
  slot_ = static_cast<std::size_t>(rank_);
  plan_for(slot_);
  if (lent_) return;

  const bool streamed = std::exchange(streams_, options_.memory > 0 && room > options_.memory);
  if (streams_ && !streamed && rank_ == 0) {
    log_.info(
        "a rank's share of {} does not fit in checkpoint.memory ({}), so training waits while "
        "it is written",
        format_bytes(room), format_bytes(options_.memory));
  }
  if (streams_ || needed > buffer_->bytes().size()) {
    pin_.reset();
    buffer_.reset();
    buffer_ = std::make_shared<PageBuffer>(streams_ ? 0 : room, PageBuffer::FaultIn::kLater);
  }
  if (!pin_ && state_.device().is_gpu()) pin_ = pin_memory(Gpu(state_.device()), buffer_->bytes());
  adopt(std::move(files_), buffer_->bytes());
}

void Snapshot::adopt(std::vector<ShardFile> files, MutableBytes free) {
  files_ = std::move(files);
  images_.clear();
  gpu_copies_.clear();
  if (streams_) return;
  for (const ShardFile& file : files_) {
    STEPWELL_CHECK(file.layout.size <= free.size());
    Image& image = images_.emplace_back(Image{free.first(file.layout.size)});
    free = free.subspan(round_up(file.layout.size, kPageSize));
    std::memcpy(image.bytes.data(), file.layout.header.data(), file.layout.header.size());
    for (const std::size_t i : file.order) {
      const auto& [bytes, allow_nan, on_gpu, guarded] = file.sources[i];
      std::byte* const to = image.bytes.data() + file.layout.offsets[i];
      if (on_gpu) gpu_copies_.push_back({bytes, to, guarded});
      if (on_gpu) image.all_on_host = false;
      if (!on_gpu && !guarded) image.copies.push_back({bytes, to});
      for (std::size_t at = 0; !on_gpu && guarded && at < bytes.size(); at += kLongestHostCopy) {
        image.guarded_copies.push_back(
            {bytes.subspan(at, std::min(kLongestHostCopy, bytes.size() - at)), to + at});
      }
    }
  }
}

void Snapshot::note_start() {
  if (options_.copies > 0 && !plan_->goes_round()) frozen_.note_start(state_, reader_);
}

Snapshot::Left Snapshot::capture(int writer, bool leave_guarded) {
  if (!std::exchange(captured_before_, true)) {
    frozen_changed_ = frozen_.note_first_save(state_, reader_);
  }
  const auto slot =
      static_cast<std::size_t>(plan_->goes_round() ? (rank_ - writer + ranks_) % ranks_ : rank_);
  if (std::exchange(frozen_changed_, false)) plan_files();
  if (std::exchange(slot_, slot) != slot) adopt(plan_->files(slot, frozen_), buffer_->bytes());
  if (tabled_ && rank_ == 0 && (!tiled_ || plan_->goes_round())) {
    tiled_ = plan_->tiled(plan_->goes_round() ? writer : 0);
  }
  if (streams_) reader_.open(state_);
  Left left{.on_gpu = gpu_copies_};
  for (std::size_t i = 0; i < images_.size(); ++i) {
    Image& image = images_[i];
    const bool deferred = leave_guarded && !image.guarded_copies.empty();
    if (!deferred && !image.stable_hashes.empty() && files_[i].hashes_to(image.stable_hashes))
      continue;
    image.stable_hashes.clear();
    copy_past_cache(image.copies);
    if (deferred) {
      std::ranges::copy(image.guarded_copies, std::back_inserter(left.guarded));
    } else {
      copy_past_cache(image.guarded_copies);
    }
  }
  return left;
}

std::function<void()> Snapshot::warming_up() const {
  return [wanted = std::weak_ptr(buffer_)] {
    for (std::size_t at = 0;; at += kFaultedAtOnce) {
      const std::shared_ptr<PageBuffer> buffer = wanted.lock();
      if (!buffer || at >= buffer->bytes().size()) return;
      const MutableBytes rest = buffer->bytes().subspan(at);
      if (!fault_in(rest.first(std::min(kFaultedAtOnce, rest.size())))) return;
    }
  };
}

// Items are aligned, so no element lies in two blocks.
void Snapshot::refuse_nan(const ShardFile& file, std::uint64_t offset, Bytes block) {
  for (const std::size_t i : file.items_in(offset, offset + block.size())) {
    const ShardFile::Source& source = file.sources[i];
    const TensorSpec& spec = file.layout.items[i].spec;
    const std::uint64_t begin = std::max(file.layout.offsets[i], offset);
    const std::uint64_t end =
        std::min(file.layout.offsets[i] + source.bytes.size(), offset + block.size());
    if (source.allow_nan || !contains_nan(spec.dtype, block.subspan(begin - offset, end - begin))) {
      continue;
    }
    nan_ = make_error(ErrorCode::kFailed,
                      "the tensor '{}' has turned NaN. Earlier checkpoints are intact; resume with "
                      "a lower learning rate or with clipping",
                      spec.name);
    throw Error(*nan_);
  }
}

std::string Snapshot::write(Store& store, const CheckpointId& id, const CheckpointExtras& extras,
                            bool last_was_published) {
  std::vector<std::unique_ptr<ByteSource>> contents;
  std::vector<ShardImage> images;
  for (std::size_t i = 0; i < files_.size(); ++i) {
    if (streams_) {
      contents.push_back(std::make_unique<StreamedFile>(files_[i], reader_));
    } else {
      contents.push_back(std::make_unique<MemorySource>(images_[i].bytes));
    }
    images.push_back(
        {&files_[i].layout, contents.back().get(),
         [this, i](std::uint64_t at, Bytes block) { refuse_nan(files_[i], at, block); },
         streams_ ? std::span<const Hash>() : images_[i].stable_hashes});
  }
  nan_.reset();
  writer_.begin_save(last_was_published);
  Manifest part = write_shards(store, writer_, id, images, extras);
  const auto before = std::exchange(last_written_, {});
  for (std::size_t i = 0; i < files_.size() && !frozen_.empty(); ++i) {
    const std::string layout = hash_text(files_[i].layout.header).hex();
    const auto found = before.find(layout);
    last_written_[layout] = part.files[i];
    if (found == before.end()) continue;
    if (frozen_.compare(files_[i], found->second, part.files[i])) frozen_changed_ = true;
    if (!streams_ && images_[i].all_on_host && found->second.blocks == part.files[i].blocks) {
      images_[i].stable_hashes = part.files[i].blocks;
    }
  }
  if (!tabled_) return encode_report(part);
  return write_tables(store, std::move(part), rank_, ranks_, tiled_ ? &*tiled_ : nullptr);
}

}  // namespace stepwell
