#include "storage/stores/posix/folders.h"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <memory>

#include "base/error.h"

namespace stepwell::posix {
namespace {

constexpr int kFolderFlags = O_RDONLY | O_DIRECTORY;
constexpr std::size_t kKnownFolders = 6;
constexpr int kMaxDepth = 64;

void make_folder(int parent, const std::string& name) {
  if (uninterrupted([&] { return mkdirat(parent, name.c_str(), 0777); }) != 0 && errno != EEXIST) {
    throw CallFailed("mkdir", errno);
  }
}

void make_with_parents(const std::filesystem::path& path) {
  if (access(path.c_str(), F_OK) == 0) return;
  if (path.has_relative_path()) make_with_parents(path.parent_path());
  make_folder(AT_FDCWD, path);
}

bool is_link(const Descriptor& parent, const std::string& name) {
  struct stat found{};
  return fstatat(parent.get(), name.c_str(), &found, AT_SYMLINK_NOFOLLOW) == 0 &&
         S_ISLNK(found.st_mode);
}

// Invalid if `name` is absent, a file or a link.
Descriptor open_child(const Descriptor& parent, const std::string& name) {
  Descriptor child = open_at(parent.get(), name, kFolderFlags | O_NOFOLLOW);
  if (!child && !means_absent(errno) && errno != ELOOP) throw CallFailed("open", errno);
  return child;
}

FolderChain descend(const std::string& root, std::string_view folder, bool make,
                    bool existed = false) {
  FolderChain chain{.path = root};
  Descriptor next = open_at(AT_FDCWD, root, kFolderFlags);
  if (!next && errno == ENOENT && make) {
    if (existed) {
      throw make_error(ErrorCode::kNotFound, "{} was deleted or moved while in use", root);
    }
    make_with_parents(root);
    next = open_at(AT_FDCWD, root, kFolderFlags);
  }
  if (!next && !means_absent(errno)) throw CallFailed("open", errno);
  while (next) {
    chain.folders.push_back(std::move(next));
    if (folder.empty()) return chain;
    const std::string name(folder.substr(0, folder.find('/')));
    folder.remove_prefix(std::min(folder.size(), name.size() + 1));
    chain.path += "/" + name;
    next = open_child(chain.last(), name);
    if (!next && errno == ENOENT && make) {
      make_folder(chain.last().get(), name);
      next = open_child(chain.last(), name);
    }
    if (!next && errno != ENOENT) {
      if (is_link(chain.last(), name)) {
        chain.end = FolderChain::End::kLink;
        return chain;
      }
      errno = ENOTDIR;
    }
  }
  if (make) throw CallFailed("open", errno);
  chain.end = FolderChain::End::kAbsent;
  return chain;
}

void sync_folder(const Descriptor& folder) {
  // File systems that write names through, such as SMB, have no fsync for folders.
  if (uninterrupted([&] { return fsync(folder.get()); }) != 0 && errno != EINVAL &&
      errno != ENOTSUP) {
    throw CallFailed("fsync of a folder", errno);
  }
}

// Any of the run's parents may be new, made a moment ago by another process, so all on this file
// system are synced, short of one that this user may not even read.
void sync_parents(const Descriptor& root) {
  struct stat below = status_of(root);
  Descriptor parent = open_at(root.get(), "..", kFolderFlags);
  while (parent) {
    const struct stat here = status_of(parent);
    if (here.st_dev != below.st_dev || same_file(here, below)) return;
    sync_folder(parent);
    below = here;
    parent = open_at(parent.get(), "..", kFolderFlags);
  }
  if (errno != EACCES && errno != EPERM) throw CallFailed("open", errno);
}

std::vector<std::string> names_in(const Descriptor& folder) {
  Descriptor again = open_at(folder.get(), ".", kFolderFlags);
  if (!again && errno == ENOENT) return {};
  const auto close = [](DIR* opened) { closedir(opened); };
  const std::unique_ptr<DIR, decltype(close)> stream(again ? fdopendir(again.get()) : nullptr);
  if (!stream) throw CallFailed("opendir", errno);
  (void)again.release();
  std::vector<std::string> names;
  while (true) {
    errno = 0;
    const dirent* entry = readdir(stream.get());
    if (entry == nullptr && errno != 0 && errno != ENOENT) throw CallFailed("readdir", errno);
    if (entry == nullptr) return names;
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
}

// NFS keeps a file that was removed while open as ".nfs" and digits.
bool is_hidden(std::string_view name) {
  return is_temporary(name) ||
         (name.size() >= 8 && name.starts_with(".nfs") &&
          name.find_first_not_of("0123456789abcdefABCDEF", 4) == std::string_view::npos);
}

// Nothing for what has gone meanwhile, a broken link or a special file.
std::optional<ListItem> look_at(const Descriptor& folder, const std::string& name) {
  struct stat found{};
  if (uninterrupted([&] { return fstatat(folder.get(), name.c_str(), &found, 0); }) != 0) {
    const int cause = errno;
    if (means_absent(cause) || is_link(folder, name)) return std::nullopt;
    throw CallFailed("stat", cause);
  }
  if (S_ISDIR(found.st_mode)) return ListItem{name, 0, true};
  if (S_ISREG(found.st_mode)) return ListItem{name, static_cast<std::uint64_t>(found.st_size)};
  return std::nullopt;
}

void add_files_below(const Descriptor& folder, const std::string& prefix, int depth,
                     std::vector<ListItem>& files) {
  if (depth > kMaxDepth) throw CallFailed("a walk through folders", ENAMETOOLONG);
  for (const std::string& name : names_in(folder)) {
    const auto item = is_hidden(name) ? std::nullopt : look_at(folder, name);
    if (!item) continue;
    if (!item->is_folder) {
      files.push_back({prefix + name, item->size});
    } else if (const Descriptor child = open_child(folder, name)) {
      add_files_below(child, fmt::format("{}{}/", prefix, name), depth + 1, files);
    }
  }
}

void remove_if_temporary(const Descriptor& folder, const std::string& name) {
  if (is_temporary(name) && unlinkat(folder.get(), name.c_str(), 0) != 0 && errno != ENOENT) {
    throw CallFailed("unlink", errno);
  }
}

void tidy_to_depth(const Descriptor& folder, int depth) {
  for (const std::string& name : names_in(folder)) {
    if (const Descriptor child = open_child(folder, name)) {
      if (depth < kMaxDepth) tidy_to_depth(child, depth + 1);
      remove_if_empty(folder.get(), name);
    } else {
      remove_if_temporary(folder, name);
    }
  }
}

}  // namespace

FolderChain FolderChain::open(const std::string& root, std::string_view folder) {
  return descend(root, folder, false);
}

FolderChain FolderChain::make(const std::string& root, std::string_view folder, bool existed) {
  FolderChain chain = descend(root, folder, true, existed);
  if (chain.end == End::kLink) {
    throw make_error(ErrorCode::kInvalid,
                     "{} is a symbolic link, and stepwell writes and deletes only inside the run; "
                     "to use another disk, move the whole run there and link to the run",
                     chain.path);
  }
  return chain;
}

void FolderSyncer::sync(const FolderChain& chain) {
  sync_folder(chain.last());
  for (std::size_t i = chain.folders.size(); i-- > 0;) {
    if (name_is_durable(status_of(chain.folders[i]))) continue;
    if (i > 0) {
      sync_folder(chain.folders[i - 1]);
    } else {
      sync_parents(chain.folders[0]);
    }
    remember(chain.folders[i]);
  }
}

bool FolderSyncer::name_is_durable(const struct stat& folder) {
  const std::lock_guard lock(mutex_);
  const auto found = std::find_if(known_.begin(), known_.end(), [&](const Known& known) {
    return same_file(known.identity, folder);
  });
  if (found == known_.end()) return false;
  std::rotate(known_.begin(), found, found + 1);
  return true;
}

void FolderSyncer::remember(const Descriptor& folder) {
  Descriptor copy(fcntl(folder.get(), F_DUPFD_CLOEXEC, 0));
  if (!copy) return;
  const struct stat identity = status_of(copy);
  const std::lock_guard lock(mutex_);
  known_.push_front({std::move(copy), identity});
  if (known_.size() > kKnownFolders) known_.pop_back();
}

std::vector<ListItem> list_folder(const Descriptor& folder, const ListOptions& options) {
  std::vector<ListItem> items;
  if (options.recursive) {
    add_files_below(folder, "", 0, items);
    std::erase_if(items, [&](const ListItem& item) { return item.name <= options.start_after; });
    std::sort(items.begin(), items.end(),
              [](const ListItem& a, const ListItem& b) { return a.name < b.name; });
    if (options.limit > 0 && items.size() > options.limit) items.resize(options.limit);
    return items;
  }
  // A log can have 100,000 names, so only those that are returned get a stat.
  std::vector<std::string> names = names_in(folder);
  std::erase_if(names, [&](const std::string& name) {
    return name <= options.start_after || is_hidden(name);
  });
  std::sort(names.begin(), names.end());
  for (const std::string& name : names) {
    if (options.limit > 0 && items.size() == options.limit) break;
    if (auto item = look_at(folder, name)) items.push_back(std::move(*item));
  }
  return items;
}

void remove_temporary_files(const Descriptor& folder) {
  for (const std::string& name : names_in(folder)) remove_if_temporary(folder, name);
}

void tidy_below(const Descriptor& folder) { tidy_to_depth(folder, 0); }

void remove_if_empty(int parent, const std::string& name) {
  if (unlinkat(parent, name.c_str(), AT_REMOVEDIR) != 0 && !means_absent(errno) &&
      errno != ENOTEMPTY && errno != EEXIST && errno != EBUSY) {
    throw CallFailed("rmdir", errno);
  }
}

}  // namespace stepwell::posix
