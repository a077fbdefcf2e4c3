#include <algorithm>
#include <deque>

#include "base/error.h"
#include "storage/run/checkpoint/checkpoint_reader.h"
#include "storage/run/checkpoint/joined_model.h"
#include "storage/run/checkpoint/names.h"

namespace stepwell {
namespace {

namespace fs = std::filesystem;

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

// Those of an earlier export, in any number of files.
std::vector<std::string> model_files_in(Store& target) {
  std::vector<std::string> names;
  for (const ListItem& item : target.list("", {})) {
    if (item.name != kManifestName && is_checkpoint_file(item.name)) names.push_back(item.name);
  }
  return names;
}

// A file of an export. In a local folder it is first written under a temporary name, so that an
// earlier export stays whole until all of the new one is there.
class ExportFile {
 public:
  ExportFile(Store& target, std::string name, std::unique_ptr<ByteSource> content)
      : target_(target), name_(std::move(name)), content_(std::move(content)) {}
  ~ExportFile() {
    std::error_code ignored;
    if (!staged_.empty()) fs::remove(staged_, ignored);
  }
  ExportFile(const ExportFile&) = delete;
  ExportFile& operator=(const ExportFile&) = delete;

  [[nodiscard]] const std::string& name() const { return name_; }

  void stage(const Env& env) {
    if (!target_.is_local()) return;
    const std::string key = fmt::format(".export.{}.stepwell-tmp", env.random_hex(16));
    staged_ = target_.url(key);
    target_.write(key, *content_);
  }

  void put_in_place() {
    std::error_code failure;
    if (!staged_.empty()) fs::rename(staged_, target_.url(name_), failure);
    // Another export to this folder may have taken the staged file for a killed one's.
    if (staged_.empty() || failure) target_.write(name_, *content_);
  }

 private:
  Store& target_;
  std::string name_;
  std::unique_ptr<ByteSource> content_;
  fs::path staged_;
};

// Loaders start from model.safetensors or the index, so the old ones go first and the new one,
// which is the last of `files`, comes last.
void replace_export(Store& target, std::deque<ExportFile>& files) {
  target.remove({std::string(kSingleModelName), std::string(kIndexName)});
  target.sync("");
  std::vector<std::string> stale = model_files_in(target);
  for (const ExportFile& file : files) std::erase(stale, file.name());
  target.remove(stale);
  for (ExportFile& file : files) {
    if (&file == &files.back()) target.sync("");
    file.put_in_place();
  }
  target.sync("");
}

}  // namespace

void export_checkpoint(CheckpointReader& reader, const fs::path& folder, bool overwrite,
                       const Env& env, std::optional<std::uint64_t> max_shard_size) {
  if (max_shard_size == 0U) {
    throw make_error(ErrorCode::kInvalid,
                     "the largest size of a shard cannot be 0; give one such as 5GB, or none");
  }
  const auto target = open_store(folder.string(), env);
  refuse_checkpoint_folder(*target);
  target->remove_temporaries("");  // of an export that was killed
  const auto check_free = [&](std::string_view name) {
    if (overwrite || !target->size(name)) return;
    throw make_error(ErrorCode::kInvalid,
                     "{} exists already; export to another folder, or ask to overwrite it",
                     target->url(name));
  };
  std::ranges::for_each(model_files_in(*target), check_free);

  const Manifest& manifest = reader.manifest();
  std::vector<JoinedFile> model = join_model(reader, *env.clock, max_shard_size);
  if (model.empty()) {
    throw make_error(ErrorCode::kNotFound, "checkpoint {} has no model tensors to export",
                     manifest.id.str());
  }
  const std::string index = joined_index(manifest, model);
  std::deque<ExportFile> files;
  for (std::size_t i = 0; i < manifest.files.size(); ++i) {
    if (manifest.files[i].role != FileEntry::Role::kSide) continue;
    const std::string name(manifest.files[i].path_in_folder());
    check_free(name);
    files.emplace_back(*target, name, reader.open_file(i));
  }
  for (JoinedFile& file : model) files.emplace_back(*target, file.name, std::move(file.content));
  if (model.size() > 1) {
    files.emplace_back(*target, std::string(kIndexName),
                       std::make_unique<MemorySource>(bytes_of(index)));
  }
  for (ExportFile& file : files) file.stage(env);
  replace_export(*target, files);
}

}  // namespace stepwell
