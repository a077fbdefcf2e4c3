#include "storage/stores/posix/posix_store.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <mutex>

#include "base/error.h"
#include "base/machine.h"
#include "storage/stores/posix/cache_lags.h"
#include "storage/stores/posix/file.h"
#include "storage/stores/posix/folders.h"

namespace stepwell::posix {
namespace {

std::string_view folder_of(std::string_view key) {
  const std::size_t slash = key.rfind('/');
  return key.substr(0, slash == std::string_view::npos ? 0 : slash);
}

std::string name_of(std::string_view key) { return std::string(key.substr(key.rfind('/') + 1)); }

struct OpenFile {
  Descriptor descriptor;
  std::uint64_t size = 0;
};

// Opening a folder makes NFS ask the server whether it has changed, and if so forget which names it
// found absent there. `root_size` is the length of the run's own path in `path`.
void refresh_folders_above(const std::string& path, std::size_t root_size) {
  for (std::size_t slash = path.rfind('/', root_size - 1); slash != std::string::npos;
       slash = path.find('/', slash + 1)) {
    if (!open_at(AT_FDCWD, path.substr(0, slash + 1), O_RDONLY | O_DIRECTORY) && errno != EACCES) {
      return;
    }
  }
}

// As in a bucket, only a regular file is an object.
std::optional<OpenFile> open_object(const std::string& path, std::size_t root_size) {
  // O_NONBLOCK, or opening a named pipe would wait for ever.
  Descriptor file = open_at(AT_FDCWD, path, O_RDONLY | O_NONBLOCK);
  if (!file && errno == ENOENT) {
    refresh_folders_above(path, root_size);
    file = open_at(AT_FDCWD, path, O_RDONLY | O_NONBLOCK);
  }
  if (!file && means_absent(errno)) return std::nullopt;
  if (!file) throw CallFailed("open", errno);
  const struct stat found = status_of(file);
  if (!S_ISREG(found.st_mode)) return std::nullopt;
  return OpenFile{std::move(file), static_cast<std::uint64_t>(found.st_size)};
}

class FileSource final : public ByteSource {
 public:
  FileSource(std::string path, std::size_t root_size, OpenFile file)
      : path_(std::move(path)),
        root_size_(root_size),
        size_(file.size),
        file_(std::make_shared<Descriptor>(std::move(file.descriptor))) {}

  [[nodiscard]] std::uint64_t size() const override { return size_; }

  void read_at(std::uint64_t offset, MutableBytes out) const override {
    STEPWELL_CHECK(offset <= size_ && out.size() <= size_ - offset);
    bool stale = false;
    retrying(Retry::kStale, "read", path_, [&] {
      const auto file = descriptor(std::exchange(stale, true));
      if (!file || read_fully(*file, offset, out) != out.size()) {
        throw make_error(ErrorCode::kNotFound, "{} was removed or cut short while {} read it",
                         path_, host_name());
      }
    });
  }

 private:
  [[nodiscard]] std::shared_ptr<const Descriptor> descriptor(bool reopen) const {
    const std::lock_guard lock(mutex_);
    if (reopen) {
      auto file = open_object(path_, root_size_);
      if (!file) return nullptr;
      file_ = std::make_shared<Descriptor>(std::move(file->descriptor));
    }
    return file_;
  }

  std::string path_;
  std::size_t root_size_;
  std::uint64_t size_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const Descriptor> file_;
};

// Needs no new block if the file exists already and does not grow by much.
void overwrite_in_place(const Descriptor& folder, const std::string& name,
                        const ByteSource& source) {
  Descriptor file = open_at(folder.get(), name, O_WRONLY | O_NOFOLLOW | O_NONBLOCK);
  if (!file) throw CallFailed("write", errno == ENOENT ? ENOSPC : errno);
  write_fully(file, source);
  if (uninterrupted([&] { return ftruncate(file.get(), static_cast<off_t>(source.size())); }) !=
      0) {
    throw CallFailed("truncate", errno);
  }
  close_checked(file);
}

class PosixStore final : public Store {
 public:
  PosixStore(std::string root, Env env) : root_(std::move(root)), env_(std::move(env)) {}

  [[nodiscard]] std::string url(std::string_view key) const override {
    return key.empty() ? root_ : fmt::format("{}/{}", root_ == "/" ? "" : root_, key);
  }

  [[nodiscard]] bool is_local() const override { return true; }

  [[nodiscard]] Duration absence_lag() const override { return cache_lags(root_).absence; }
  [[nodiscard]] Duration change_lag() const override { return cache_lags(root_).change; }

  [[nodiscard]] Created create(std::string_view key, std::string_view content) override {
    check_key(key);
    bool linked = false;
    return retrying(Retry::kStaleOrVanished, "create", url(key), [&] {
      const FolderChain chain = make_folders_for(key);
      if (!linked) {
        TemporaryFile file(chain.last(), name_of(key), env_);
        file.fill_durably(MemorySource(bytes_of(content)));
        linked = file.link();
      }
      if (!linked) return Created::kAlreadyExists;
      syncer_.sync(chain);
      return Created::kYes;
    });
  }

  void put(std::string_view key, std::string_view content) override {
    check_key(key);
    const MemorySource source(bytes_of(content));
    retrying(Retry::kStaleOrVanished, "write", url(key), [&] {
      const FolderChain chain = make_folders_for(key);
      try {
        TemporaryFile file(chain.last(), name_of(key), env_);
        file.fill(source);
        file.rename();
      } catch (const CallFailed& failure) {
        if (failure.number != ENOSPC && failure.number != EDQUOT) throw;
        overwrite_in_place(chain.last(), name_of(key), source);
      }
    });
  }

  void extend(std::string_view key, std::string_view content) override {
    check_key(key);
    retrying(Retry::kStaleOrVanished, "write", url(key), [&] {
      const FolderChain chain = make_folders_for(key);
      Descriptor file =
          open_at(chain.last().get(), name_of(key), O_WRONLY | O_CREAT | O_NOFOLLOW | O_NONBLOCK);
      if (!file) throw CallFailed("open", errno);
      const auto held = std::min(static_cast<std::size_t>(status_of(file).st_size), content.size());
      write_at(file, held, bytes_of(content.substr(held)));
      close_checked(file);
    });
  }

  void write(std::string_view key, const ByteSource& source) override {
    check_key(key);
    retrying(Retry::kStaleOrVanished, "write", url(key), [&] {
      const FolderChain chain = make_folders_for(key);
      TemporaryFile file(chain.last(), name_of(key), env_);
      file.fill_durably(source);
      file.rename();
      syncer_.sync(chain);
    });
  }

  [[nodiscard]] std::optional<std::string> version(std::string_view key) override {
    check_key(key);
    const std::string path = url(key);
    return retrying(Retry::kStale, "read", path, [&]() -> std::optional<std::string> {
      const auto file = find(path);
      if (!file) return std::nullopt;
      const struct stat found = status_of(file->descriptor);
      return fmt::format("{} {} {}.{}", found.st_ino, found.st_size, found.st_mtim.tv_sec,
                         found.st_mtim.tv_nsec);
    });
  }

  [[nodiscard]] bool duplicate(std::string_view from, std::string_view key) override {
    check_key(from);
    check_key(key);
    return retrying(Retry::kStale, "link", url(key), [&] {
      const FolderChain source = FolderChain::open(root_, folder_of(from));
      if (source.end != FolderChain::End::kReached) return false;
      const FolderChain chain = make_folders_for(key);
      if (!link_durably(source.last(), name_of(from), chain.last(), name_of(key))) return false;
      syncer_.sync(chain);
      return true;
    });
  }

  [[nodiscard]] bool touch(std::string_view key) override {
    check_key(key);
    const std::string path = url(key);
    return retrying(Retry::kStale, "touch", path, [&] {
      auto file = find(path);
      if (!file) return false;
      if (futimens(file->descriptor.get(), nullptr) == 0) return true;
      if (errno != EACCES && errno != EPERM) throw CallFailed("futimens", errno);
      // Another user's file can only be replaced by its like.
      write(key, FileSource(path, root_.size(), std::move(*file)));
      return true;
    });
  }

  [[nodiscard]] std::optional<std::string> read(std::string_view key,
                                                std::uint64_t limit) override {
    check_key(key);
    const std::string path = url(key);
    return retrying(Retry::kStale, "read", path, [&]() -> std::optional<std::string> {
      const auto file = find(path);
      if (!file) return std::nullopt;
      if (file->size > limit) {
        throw make_error(ErrorCode::kDamaged, "{} has {} bytes, more than the {} it can have", path,
                         file->size, limit);
      }
      std::string content(file->size, '\0');
      content.resize(read_fully(file->descriptor, 0, std::as_writable_bytes(std::span(content))));
      return content;
    });
  }

  [[nodiscard]] std::unique_ptr<ByteSource> open(std::string_view key) override {
    check_key(key);
    const std::string path = url(key);
    auto file = retrying(Retry::kStale, "read", path, [&] { return find(path); });
    return file ? std::make_unique<FileSource>(path, root_.size(), std::move(*file)) : nullptr;
  }

  // By opening it: stat alone may answer from NFS's cache.
  [[nodiscard]] std::optional<std::uint64_t> size(std::string_view key) override {
    const auto source = open(key);
    return source ? std::optional(source->size()) : std::nullopt;
  }

  [[nodiscard]] std::vector<ListItem> list(std::string_view folder,
                                           const ListOptions& options) override {
    check_folder(folder);
    return retrying(Retry::kStale, "list", url(folder), [&] {
      if (options.recursive) {
        const FolderChain chain = FolderChain::open(root_, folder);
        const bool reached = chain.end == FolderChain::End::kReached;
        return reached ? list_folder(chain.last(), options) : std::vector<ListItem>();
      }
      const std::string path = url(folder);
      refresh_folders_above(path, root_.size());
      const Descriptor opened = open_at(AT_FDCWD, path, O_RDONLY | O_DIRECTORY);
      if (!opened && !means_absent(errno)) throw CallFailed("open", errno);
      return opened ? list_folder(opened, options) : std::vector<ListItem>();
    });
  }

  // One key that cannot be removed does not keep the others on a full disk.
  void remove(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) check_key(key);
    std::exception_ptr first_failure;
    for (const std::string& key : keys) {
      try {
        retrying(Retry::kStale, "remove", url(key), [&] { remove_one(key); });
      } catch (const Error&) {
        if (!first_failure) first_failure = std::current_exception();
      }
    }
    if (first_failure) std::rethrow_exception(first_failure);
  }

  void tidy(std::string_view folder) override {
    check_folder(folder);
    retrying(Retry::kStale, "tidy", url(folder), [&] {
      const FolderChain chain = FolderChain::open(root_, folder);
      if (chain.end != FolderChain::End::kReached) return;
      tidy_below(chain.last());
      if (folder.empty()) {
        // The folder above the run may well be someone else's, so a refusal is no error.
        if (rmdir(root_.c_str()) == 0) existed_ = false;
      } else {
        remove_if_empty(chain.folders[chain.folders.size() - 2].get(), name_of(folder));
      }
    });
  }

  void remove_temporaries(std::string_view folder) override {
    check_folder(folder);
    retrying(Retry::kStale, "tidy", url(folder), [&] {
      const FolderChain chain = FolderChain::open(root_, folder);
      if (chain.end == FolderChain::End::kReached) remove_temporary_files(chain.last());
    });
  }

  void sync(std::string_view folder) override {
    check_folder(folder);
    retrying(Retry::kStale, "sync", url(folder), [&] {
      const FolderChain chain = FolderChain::open(root_, folder);
      if (chain.end == FolderChain::End::kReached) syncer_.sync(chain);
    });
  }

 private:
  std::optional<OpenFile> find(const std::string& path) {
    std::optional<OpenFile> file = open_object(path, root_.size());
    if (file) existed_ = true;
    return file;
  }

  [[nodiscard]] FolderChain make_folders_for(std::string_view key) const {
    return FolderChain::make(root_, folder_of(key), existed_);
  }

  void remove_one(const std::string& key) const {
    const FolderChain chain = FolderChain::open(root_, folder_of(key));
    if (chain.end == FolderChain::End::kAbsent) return;
    if (chain.end == FolderChain::End::kLink) {
      throw make_error(ErrorCode::kDenied,
                       "will not remove {} on {}: {} is a symbolic link, and stepwell deletes only "
                       "inside the run; remove it yourself",
                       url(key), host_name(), chain.path);
    }
    const std::string name = name_of(key);
    if (uninterrupted([&] { return unlinkat(chain.last().get(), name.c_str(), 0); }) != 0 &&
        errno != ENOENT && errno != EISDIR) {
      throw CallFailed("unlink", errno);
    }
  }

  std::string root_;
  Env env_;
  FolderSyncer syncer_;
  std::atomic<bool> existed_ = false;  // an object has been found below the root
};

}  // namespace
}  // namespace stepwell::posix

namespace stepwell {

std::shared_ptr<Store> open_posix_store(std::string root, const Env& env) {
  STEPWELL_CHECK(root.starts_with('/'));
  return std::make_shared<posix::PosixStore>(std::move(root), env);
}

}  // namespace stepwell
