#include "tools/doctor/scratch.h"

#include <unistd.h>

namespace stepwell {

Scratch::Scratch(std::shared_ptr<Store> store, Env env, const Interruption& interruption,
                 std::string folder)
    : store_(std::move(store)),
      env_(std::move(env)),
      interruption_(interruption),
      folder_(std::move(folder)) {
  if (!store_->is_local()) return;
  namespace fs = std::filesystem;
  std::error_code ignored;
  for (fs::path path = store_->url("");
       fs::symlink_status(path, ignored).type() == fs::file_type::not_found;
       path = path.parent_path()) {
    new_folders_.push_back(path);
  }
}

std::string Scratch::key(const std::string& name) {
  interruption_.check();
  const std::lock_guard lock(mutex_);
  return *keys_.insert(folder_ + '/' + name).first;
}

void Scratch::remove() {
  const std::lock_guard lock(mutex_);
  // By name and not from a listing, which may be forbidden or late.
  store_->remove({keys_.begin(), keys_.end()});
  store_->tidy(folder_);
  // This fails, as it should, for a folder in which someone else has put anything since.
  for (const std::filesystem::path& path : new_folders_) rmdir(path.c_str());
}

}  // namespace stepwell
