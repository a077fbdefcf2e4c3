#include <stepwell/reader.h>

#include <mutex>

#include "base/error.h"
#include "storage/run/checkpoint/checkpoint_reader.h"
#include "storage/run/reading/local_folder.h"
#include "storage/run/reading/read_targets.h"
#include "storage/run/reading/run_view.h"
#include "storage/run/retention/pin.h"

namespace stepwell {

class Checkpoint::Impl {
 public:
  Impl(std::shared_ptr<RunView> view, CheckpointId id, Lease lease)
      : view_(std::move(view)), id_(std::move(id)), lease_(std::move(lease)) {
    const std::string hash = view_->with_log([&](const RunLog& log) {
      const CheckpointRecord* record = log.state().find(id_);
      if (record == nullptr) {
        throw make_error(ErrorCode::kRetired, "checkpoint {} has been retired", id_.str());
      }
      info_ = info_of(*view_->store(), *record, log.state().best());
      return record->published.manifest_hash;
    });
    guarded([&] { reader_.emplace(view_->store(), view_->env(), id_, hash); });
  }

  [[nodiscard]] const CheckpointInfo& info() const { return info_; }
  [[nodiscard]] const Manifest& manifest() const { return reader_->manifest(); }

  void read(const std::vector<TensorTarget>& targets, GpuStream stream) {
    guarded([&] { read_targets(*reader_, targets, stream); });
  }

  void export_to(const std::filesystem::path& folder, bool overwrite,
                 std::optional<std::uint64_t> max_shard_size) {
    guarded([&] { export_checkpoint(*reader_, folder, overwrite, view_->env(), max_shard_size); });
  }

  std::filesystem::path local_folder(bool state) {
    std::filesystem::path path;
    guarded([&] {
      if (!folder_) folder_.emplace(view_->store(), view_->env(), *reader_);
      path = folder_->get(state);
    });
    return path;
  }

  void report(const Metrics& score) {
    if (view_->name().empty()) return;
    view_->record_score(id_, score);
    view_->with_log([&](const RunLog& log) {
      const CheckpointRecord* record = log.state().find(id_);
      if (record != nullptr) info_ = info_of(*view_->store(), *record, log.state().best());
    });
  }

 private:
  // Lets the log say whether what looks like damage is retention's doing.
  void guarded(const std::function<void()>& action) {
    std::optional<Error> failure;
    try {
      const std::lock_guard lock(mutex_);
      action();
      return;
    } catch (const Error& error) {
      failure = error;
    }
    throw view_->with_log([&](RunLog& log) {
      return explain_failed_read(*view_->store(), log, view_->env(), id_, *failure);
    });
  }

  std::shared_ptr<RunView> view_;
  CheckpointId id_;
  Lease lease_;
  CheckpointInfo info_;
  std::mutex mutex_;  // for all below
  std::optional<CheckpointReader> reader_;
  std::optional<LocalFolder> folder_;
};

Checkpoint open_checkpoint(const std::shared_ptr<RunView>& view, const CheckpointId& id,
                           Lease lease) {
  return Checkpoint(std::make_unique<Checkpoint::Impl>(view, id, std::move(lease)));
}

Checkpoint::Checkpoint(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Checkpoint::~Checkpoint() = default;
Checkpoint::Checkpoint(Checkpoint&&) noexcept = default;
Checkpoint& Checkpoint::operator=(Checkpoint&&) noexcept = default;

const CheckpointInfo& Checkpoint::info() const { return impl_->info(); }

std::vector<TensorInfo> Checkpoint::tensors() const { return list_tensors(impl_->manifest()); }

Settings Checkpoint::metadata() const { return impl_->manifest().metadata; }

void Checkpoint::read(const std::vector<TensorTarget>& targets, GpuStream stream) const {
  impl_->read(targets, stream);
}

std::filesystem::path Checkpoint::local_folder(bool state) { return impl_->local_folder(state); }

void Checkpoint::export_to(const std::filesystem::path& folder, bool overwrite,
                           std::optional<std::uint64_t> max_shard_size) const {
  impl_->export_to(folder, overwrite, max_shard_size);
}

void Checkpoint::report(const Metrics& score) { impl_->report(score); }

}  // namespace stepwell
