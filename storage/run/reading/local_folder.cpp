#include "storage/run/reading/local_folder.h"

#include <algorithm>

#include "base/error.h"
#include "storage/run/checkpoint/joined_model.h"
#include "storage/run/checkpoint/names.h"

namespace stepwell {
namespace {

namespace fs = std::filesystem;

bool is_wanted(const FileEntry& file, bool state) {
  return state || (file.role != FileEntry::Role::kState && file.role != FileEntry::Role::kTable);
}

std::string name_in_folder(const FileEntry& file) {
  const std::optional<CheckpointId> holder = checkpoint_of_path(file.path);
  return holder ? file.path.substr(holder->folder().size() + 1) : file.path;
}

bool needs_joining(const Manifest& manifest) {
  const auto is_loaded = [](const FileEntry& file) {
    return file.role == FileEntry::Role::kIndex || name_in_folder(file) == kSingleModelName;
  };
  return std::ranges::none_of(manifest.files, is_loaded) &&
         std::ranges::any_of(manifest.tensors, is_of_the_model, &TensorEntry::spec);
}

}  // namespace

LocalFolder::LocalFolder(std::shared_ptr<Store> store, Env env, CheckpointReader& reader)
    : store_(std::move(store)),
      env_(std::move(env)),
      reader_(reader),
      needs_joining_(needs_joining(reader.manifest())) {}

LocalFolder::~LocalFolder() {
  if (!copy_ || mirror_.empty()) return;
  try {
    hand_back();
  } catch (const std::exception& error) {
    env_.log.warn("files that were put into the folder of checkpoint {} are lost: {}",
                  reader_.manifest().id.str(), error.what());
  }
}

fs::path LocalFolder::get(bool state) {
  const Manifest& manifest = reader_.manifest();
  const bool local = store_->is_local();
  const bool in_place = !copy_ && !needs_joining_ && lies_together(state);
  if (!in_place && !copy_) begin();
  // First, since the blocks that this verifies need not be read again.
  if (local && needs_joining_) join(reader_);
  for (std::size_t file = 0; file < manifest.files.size(); ++file) {
    if (!is_wanted(manifest.files[file], state)) continue;
    if (local) reader_.verify_file(file);
    if (!in_place && mirror_.empty()) bring(file);
  }
  if (needs_joining_) join_downloaded();
  if (in_place) return store_->url(manifest.id.folder());
  return mirror_.empty() ? copy_->path() : copy_->path() / mirror_;
}

bool LocalFolder::lies_together(bool state) const {
  const auto elsewhere = [&](const FileEntry& file) {
    return is_wanted(file, state) && checkpoint_of_path(file.path) != reader_.manifest().id;
  };
  return store_->is_local() && std::ranges::none_of(reader_.manifest().files, elsewhere);
}

void LocalFolder::begin() {
  const Manifest& manifest = reader_.manifest();
  own_names_ = {std::string(kManifestName), std::string(kIndexName)};
  for (const FileEntry& file : manifest.files) {
    own_names_.insert(*fs::path(name_in_folder(file)).begin());
  }
  auto copy = std::make_unique<LocalCopy>();
  if (lies_together(true)) {
    // As deep as in the run, so that the manifest's paths lead from two folders up.
    mirror_ = manifest.id.folder();
    std::set<std::string> names = own_names_;
    for (const ListItem& item : store_->list(mirror_, {})) names.insert(item.name);
    names.erase(std::string(kIndexName));
    for (const std::string& name : names) {
      const std::string key = fmt::format("{}/{}", mirror_, name);
      copy->link(key, fs::path(store_->url(mirror_)) / name);
    }
  } else {
    copy->copy(kManifestName, MemorySource(bytes_of(reader_.manifest_text())));
  }
  copy_ = std::move(copy);
}

void LocalFolder::bring(std::size_t index) {
  const FileEntry& file = reader_.manifest().files[index];
  const std::string name = name_in_folder(file);
  if (const auto earlier = brought_.find(name); earlier != brought_.end()) {
    if (earlier->second == index) return;
    throw make_error(ErrorCode::kFailed,
                     "checkpoint {} has two files named {}, so they cannot lie in one folder; "
                     "export it instead",
                     reader_.manifest().id.str(), name);
  }
  if (store_->is_local()) {
    copy_->link(name, store_->url(file.path));
  } else {
    copy_->copy(name, *reader_.open_file(index));
  }
  brought_[name] = index;
}

void LocalFolder::join(CheckpointReader& from) {
  std::vector<JoinedFile> files = join_model(from, *env_.clock);
  // Not model*, which is how programs look for the shards.
  std::string& name = files.front().name = "joined.safetensors";
  const fs::path folder = mirror_;
  while (own_names_.contains(name) || fs::exists(copy_->path() / folder / name))
    name.insert(0, "_");
  copy_->copy((folder / name).string(), *files.front().content);
  own_names_.insert(name);
  const std::string index = joined_index(from.manifest(), files);
  copy_->copy((folder / kIndexName).string(), MemorySource(bytes_of(index)));
  needs_joining_ = false;
}

// Reads the copies as a run of their own, so that no shard is fetched twice.
void LocalFolder::join_downloaded() {
  const Manifest& manifest = reader_.manifest();
  const LocalCopy run;
  run.link(fmt::format("{}/{}", manifest.id.folder(), kManifestName),
           copy_->path() / kManifestName);
  for (const auto& [name, index] : brought_) {
    run.link(manifest.files[index].path, copy_->path() / name);
  }
  for (std::size_t index = 0; index < manifest.files.size(); ++index) {
    const FileEntry& file = manifest.files[index];
    if (file.role == FileEntry::Role::kTable && !brought_.contains(name_in_folder(file))) {
      run.copy(file.path, *reader_.open_file(index));
    }
  }
  CheckpointReader downloaded(open_store(run.path().string(), env_), env_, manifest.id, "");
  join(downloaded);
}

// What an evaluator has written beside the weights stays with the checkpoint, as it does in place.
void LocalFolder::hand_back() const {
  using Copy = fs::copy_options;
  for (const fs::directory_entry& entry : fs::directory_iterator(copy_->path() / mirror_)) {
    const fs::path name = entry.path().filename();
    if (entry.is_symlink() || own_names_.contains(name)) continue;
    fs::copy(entry, store_->url(mirror_) / name,
             Copy::recursive | Copy::copy_symlinks | Copy::overwrite_existing);
  }
}

}  // namespace stepwell
