#include <stepwell/reader.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "base/error.h"
#include "storage/run/checkpoint/checkpoint_reader.h"
#include "storage/run/reading/local_copy.h"
#include "storage/run/reading/read_targets.h"
#include "storage/run/reading/run_view.h"
#include "storage/run/retention/pin.h"

namespace stepwell {
namespace {

bool is_wanted(const FileEntry& file, bool state) {
  return state || (file.role != FileEntry::Role::kState && file.role != FileEntry::Role::kTable);
}

std::string name_in_folder(const FileEntry& file) {
  const std::optional<CheckpointId> holder = checkpoint_of_path(file.path);
  return holder ? file.path.substr(holder->folder().size() + 1) : file.path;
}

}  // namespace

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

  void export_to(const std::filesystem::path& folder, bool overwrite) {
    guarded([&] { export_checkpoint(*reader_, folder, overwrite, view_->env()); });
  }

  std::filesystem::path local_folder(bool state) {
    const auto elsewhere = [&](const FileEntry& file) {
      return is_wanted(file, state) && checkpoint_of_path(file.path) != id_;
    };
    const bool in_place =
        view_->store()->is_local() && std::ranges::none_of(manifest().files, elsewhere);
    guarded([&] {
      if (!in_place && !copy_) {
        auto copy = std::make_unique<LocalCopy>();
        copy->copy(kManifestName, MemorySource(bytes_of(reader_->manifest_text())));
        copy_ = std::move(copy);
      }
      for (std::size_t file = 0; file < manifest().files.size(); ++file) {
        if (!is_wanted(manifest().files[file], state)) continue;
        if (view_->store()->is_local()) reader_->verify_file(file);
        if (!in_place) bring(file);
      }
    });
    return in_place ? std::filesystem::path(info_.path) : copy_->path();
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

  void bring(std::size_t index) {
    const FileEntry& file = manifest().files[index];
    const std::string name = name_in_folder(file);
    if (const auto earlier = brought_.find(name); earlier != brought_.end()) {
      if (earlier->second == index) return;
      throw make_error(ErrorCode::kFailed,
                       "checkpoint {} has two files named {}, so they cannot lie in one folder; "
                       "export it instead",
                       info_.id, name);
    }
    if (view_->store()->is_local()) {
      copy_->link(name, view_->store()->url(file.path));
    } else {
      copy_->copy(name, *reader_->open_file(index));
    }
    brought_[name] = index;
  }

  std::shared_ptr<RunView> view_;
  CheckpointId id_;
  Lease lease_;
  CheckpointInfo info_;
  std::mutex mutex_;  // for all below
  std::optional<CheckpointReader> reader_;
  std::unique_ptr<LocalCopy> copy_;
  std::map<std::string, std::size_t> brought_;  // into `copy_`: files by name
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

void Checkpoint::export_to(const std::filesystem::path& folder, bool overwrite) const {
  impl_->export_to(folder, overwrite);
}

void Checkpoint::report(const Metrics& score) { impl_->report(score); }

}  // namespace stepwell
