#include "worker/saving/capturer.h"

#include "base/error.h"

namespace stepwell {

Problem current_problem() {
  const Error error = current_error();
  return {error.code(), error.what()};
}

// Shared with the thread that writes the snapshot.
struct Capturer::Shards {
  Snapshot snapshot;
  std::optional<GpuCopier> gpu{};

  to_master::ShardsWritten write(Store& store, const CheckpointId& id,
                                 const CheckpointExtras& extras, bool last_was_published) {
    to_master::ShardsWritten result;
    try {
      if (gpu) gpu->finish();
    } catch (...) {
      // A GPU does not recover within a process, and may yet write into the buffer.
      result.fatal = true;
      result.problem = current_problem();
      return result;
    }
    try {
      result.report = snapshot.write(store, id, extras, last_was_published);
    } catch (...) {
      const std::optional<Error>& nan = snapshot.nan();
      result.fatal = nan.has_value();
      result.problem = nan ? Problem{nan->code(), nan->what()} : current_problem();
    }
    return result;
  }
};

Capturer::Capturer(RankLink& link, const TrackedState& state, const Layout& layout,
                   const RunOptions& options, Snapshot::Buffer buffer)
    : link_(link),
      state_(state),
      layout_(layout),
      planned_version_(layout.version()),
      sample_(state.all(), link.size(), options.checkpoint, layout.duties().compared),
      shards_(new Shards{Snapshot(state, layout.duties(), link.rank(), link.size(), options,
                                  link.env().log, buffer)}) {
  prepare_gpu();
}

Snapshot& Capturer::snapshot() { return shards_->snapshot; }

void Capturer::prepare_gpu() {
  if (!state_.device().is_gpu()) return;
  if (!shards_->gpu) shards_->gpu.emplace(state_.device(), link_.options().timeouts.save);
  shards_->gpu->reserve(sample_.gpu_bytes());
}

void Capturer::let_go() const noexcept {
  if (deferred_) deferred_->finish();
  shards_->snapshot.let_go();
  if (shards_->gpu) shards_->gpu->let_go();
}

void Capturer::guard() {
  guard_seen_ = true;
  if (deferred_) std::exchange(deferred_, nullptr)->finish();
  if (!shards_->gpu) return;
  shards_->gpu->guard(state_.stream(), [&] { link_.mailbox().throw_if_failed(); });
}

void Capturer::follow_changes() {
  if (std::exchange(planned_version_, layout_.version()) == layout_.version()) return;
  const Duties duties = layout_.duties();
  sample_ = ReplicaSample(state_.all(), link_.size(), link_.options().checkpoint, duties.compared);
  shards_->snapshot.retarget(duties);
  prepare_gpu();
}

Capturer::Write Capturer::capture(std::int64_t number, const CheckpointId& id, int writer) {
  Snapshot::Left left = shards_->snapshot.capture(writer, guard_seen_);
  // Starting from the owner's token, a job that restarts often does not sample the same windows.
  const std::uint64_t turn = (hash_text(id.owner).low >> 1U) + static_cast<std::uint64_t>(number);
  std::vector<ReplicaSample::Late> windows;
  const auto hashes = std::make_shared<ReplicaSample::Hashes>(
      sample_.hashes(turn, guard_seen_ ? &windows : nullptr));
  const std::size_t jobs = left.guarded.size() + windows.size();
  deferred_ = std::make_shared<SharedWork>(
      jobs,
      [copies = std::move(left.guarded), windows = std::move(windows), hashes](std::size_t job) {
        if (job < copies.size()) return copy_past_cache({&copies[job], 1});
        ReplicaSample::fill_in(*hashes, windows[job - copies.size()]);
      });
  std::vector<ReplicaSample::Late> late;
  if (shards_->gpu) {
    late = sample_.add_gpu_copies(turn, shards_->gpu->spare(), left.on_gpu);
    // A program that never calls the guard would change its tensors in mid-copy.
    for (GpuCopy& copy : left.on_gpu) copy.guarded = copy.guarded && guard_seen_;
    shards_->gpu->start(std::move(left.on_gpu), state_.stream(),
                        [&] { link_.mailbox().throw_if_failed(); });
  }
  return [shards = shards_, deferred = deferred_, hashes, late = std::move(late), number, id,
          labels = sample_.labels()](Store& store, const CheckpointExtras& extras,
                                     bool last_was_published) {
    deferred->finish();
    Written written{shards->write(store, id, extras, last_was_published)};
    written.result.number = number;
    for (const auto& window : late) ReplicaSample::fill_in(*hashes, window);
    written.explanation = ReplicaSample::digest(labels, *hashes, written.result);
    return written;
  };
}

}  // namespace stepwell
