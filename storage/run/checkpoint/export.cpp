#include <algorithm>
#include <mutex>

#include "base/error.h"
#include "storage/run/checkpoint/checkpoint_reader.h"
#include "storage/run/checkpoint/names.h"
#include "storage/run/checkpoint/shard.h"

namespace stepwell {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kExportChunk = 32 * kMiB;

// The model as one safetensors file, put together as it is read. Its tensors are sorted, so equal
// weights give equal files however they were sharded.
class JoinedModel final : public ByteSource {
 public:
  JoinedModel(CheckpointReader& reader, const Clock& clock) : reader_(reader), clock_(clock) {
    const std::vector<TensorEntry>& all = reader.manifest().tensors;
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (all[i].spec.section == Section::kModel && !all[i].spec.per_rank) tensors_.push_back(i);
    }
    if (tensors_.empty()) {
      throw make_error(ErrorCode::kNotFound, "checkpoint {} has no model tensors to export",
                       reader.manifest().id.str());
    }
    // Widest first is the layout's own order, so the offsets ascend.
    const auto key = [&](std::size_t i) {
      return std::pair(-dtype_bits(all[i].spec.dtype), std::string_view(all[i].spec.name));
    };
    std::sort(tensors_.begin(), tensors_.end(),
              [&](std::size_t a, std::size_t b) { return key(a) < key(b); });
    std::vector<ShardItem> items;
    items.reserve(tensors_.size());
    for (const std::size_t i : tensors_) {
      items.push_back({all[i].spec, FlatRange{0, element_count(all[i].spec.shape)}});
    }
    layout_ = lay_out_shard(Section::kModel, 1, 1, std::move(items));
  }

  [[nodiscard]] std::uint64_t size() const override { return layout_.size; }
  [[nodiscard]] std::uint64_t preferred_read_size() const override { return kExportChunk; }

  void read_at(std::uint64_t offset, MutableBytes out) const override {
    clock_.sleep(Duration::zero());  // where an interruption shows
    const Bytes header = bytes_of(layout_.header);
    if (offset < header.size()) {
      std::copy_n(header.data() + offset, std::min(out.size(), header.size() - offset), out.data());
    }
    const std::vector<std::uint64_t>& starts = layout_.offsets;
    const std::uint64_t end = offset + out.size();
    const auto after = std::upper_bound(starts.begin() + 1, starts.end(), offset);
    std::vector<CheckpointReader::ByteTarget> targets;
    for (auto i = static_cast<std::size_t>(after - starts.begin()) - 1;
         i < starts.size() && starts[i] < end; ++i) {
      const std::uint64_t from = std::max(starts[i], offset);
      const std::uint64_t to = std::min(i + 1 < starts.size() ? starts[i + 1] : size(), end);
      targets.push_back({tensors_[i], from - starts[i], out.subspan(from - offset, to - from)});
    }
    const std::lock_guard lock(mutex_);
    reader_.read_bytes(targets);
  }

 private:
  CheckpointReader& reader_;
  const Clock& clock_;
  std::vector<std::size_t> tensors_;
  ShardLayout layout_;
  mutable std::mutex mutex_;
};

void refuse_checkpoint_folder(const Store& target) {
  std::error_code unresolved;
  const fs::path path = target.is_local() ? fs::weakly_canonical(target.url(""), unresolved)
                                          : fs::path(target.url(""));
  if (path.parent_path().filename() == "steps" && CheckpointId::parse(path.filename().string())) {
    throw make_error(ErrorCode::kInvalid,
                     "{} is a checkpoint's own folder, which must not change; export elsewhere",
                     target.url(""));
  }
}

}  // namespace

void export_checkpoint(CheckpointReader& reader, const fs::path& folder, bool overwrite,
                       const Env& env) {
  const auto target = open_store(folder.string(), env);
  refuse_checkpoint_folder(*target);
  target->remove_temporaries("");  // of an export that was killed
  const auto check_free = [&](std::string_view name) {
    if (overwrite || !target->size(name)) return;
    throw make_error(ErrorCode::kInvalid,
                     "{} exists already; export to another folder, or ask to overwrite it",
                     target->url(name));
  };
  check_free(kSingleModelName);
  const std::vector<FileEntry>& files = reader.manifest().files;
  std::vector<std::size_t> side_files;
  for (std::size_t i = 0; i < files.size(); ++i) {
    if (files[i].role != FileEntry::Role::kSide) continue;
    check_free(files[i].path_in_folder());
    // Checked first, so that damage anywhere leaves no half export.
    reader.verify_file(i);
    side_files.push_back(i);
  }
  target->write(kSingleModelName, JoinedModel(reader, *env.clock));
  for (const std::size_t i : side_files) {
    target->write(files[i].path_in_folder(), *reader.open_file(i));
  }
}

}  // namespace stepwell
