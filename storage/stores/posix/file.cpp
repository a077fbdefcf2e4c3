#include "storage/stores/posix/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>

#include "base/error.h"
#include "base/machine.h"
#include "base/page_buffer.h"

namespace stepwell::posix {
namespace {

constexpr std::string_view kTemporarySuffix = ".stepwell-tmp";
constexpr std::size_t kNameKeptInTemporary = 64;
constexpr std::uint64_t kDirectFrom = 4 * kMiB;
constexpr std::uint64_t kLargestWrite = 256 * kMiB;  // the disk idles between two writes
constexpr std::uint64_t kCopyChunk = 8 * kMiB;

// Passing `ulimit -f` raises SIGXFSZ in the writing thread, which would kill the process. With the
// signal held back the write fails with EFBIG, and the program's own handlers stay as they are.
class FileSizeSignalHeld {
 public:
  FileSizeSignalHeld() {
    sigemptyset(&signal_);
    sigaddset(&signal_, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &signal_, &before_);
  }
  ~FileSizeSignalHeld() {
    const timespec at_once{};
    sigtimedwait(&signal_, nullptr, &at_once);
    pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }
  FileSizeSignalHeld(const FileSizeSignalHeld&) = delete;
  FileSizeSignalHeld& operator=(const FileSizeSignalHeld&) = delete;

 private:
  sigset_t signal_{};
  sigset_t before_{};
};

// Appends directly while whole aligned pages come and the file system agrees, then buffered.
class Appender {
 public:
  Appender(int file, bool direct, std::uint64_t offset = 0)
      : file_(file), direct_(direct && set_direct(true)), offset_(offset) {}

  void append(Bytes bytes) {
    while (!bytes.empty()) {
      const bool aligned = reinterpret_cast<std::uintptr_t>(bytes.data()) % kPageSize == 0 &&
                           offset_ % kPageSize == 0 && bytes.size() >= kPageSize;
      if (direct_ && !aligned) stop_direct();
      std::size_t length = std::min<std::size_t>(bytes.size(), kLargestWrite);
      if (direct_) length -= length % kPageSize;
      const ssize_t written = uninterrupted(
          [&] { return pwrite(file_, bytes.data(), length, static_cast<off_t>(offset_)); });
      if (written < 0 && direct_ && (errno == EINVAL || errno == EFAULT)) {
        stop_direct();
        continue;
      }
      if (written <= 0) throw CallFailed("write", written == 0 ? EIO : errno);
      bytes = bytes.subspan(static_cast<std::size_t>(written));
      offset_ += static_cast<std::uint64_t>(written);
    }
  }

 private:
  [[nodiscard]] bool set_direct(bool on) const {
    return fcntl(file_, F_SETFL, on ? O_DIRECT : 0) == 0;
  }

  void stop_direct() {
    if (!set_direct(false)) throw CallFailed("fcntl", errno);
    direct_ = false;
  }

  int file_;
  bool direct_;
  std::uint64_t offset_;
};

std::pair<ErrorCode, std::string_view> code_and_advice(const CallFailed& failure) {
  const int number = failure.number;
  if (std::string_view(failure.call) == "link" &&
      (number == EPERM || number == ENOTSUP || number == ENOSYS || number == EMLINK)) {
    return {ErrorCode::kUnsupported,
            "this file system has no hard links, which stepwell needs to publish atomically; use "
            "another one, or for a mounted bucket its s3:// or gs:// address"};
  }
  switch (number) {
    case ENOSPC:
      return {ErrorCode::kNoSpace, "the disk is full: free some space or keep fewer checkpoints"};
    case EDQUOT:
      return {ErrorCode::kNoSpace, "free some space, raise the quota or keep fewer checkpoints"};
    case EFBIG:
      return {ErrorCode::kNoSpace,
              "it passes the limit on a file's size: raise `ulimit -f` or write more shards"};
    case EACCES:
    case EPERM:
      return {ErrorCode::kDenied, "check the owner and permissions of it and the folders above it"};
    case EROFS:
      return {ErrorCode::kDenied, "mount it writable or choose another location"};
    case ENOTDIR:
    case EISDIR:
      return {ErrorCode::kInvalid, "something else has taken a name on this path: move it away"};
    case ENAMETOOLONG:
      return {ErrorCode::kInvalid, "choose a shorter name"};
    case ENOENT:
      return {ErrorCode::kStorage, "check that no link on this path is broken"};
    case EMFILE:
      return {ErrorCode::kStorage, "raise `ulimit -n`"};
    case ETIMEDOUT:
      return {ErrorCode::kTimeout, "check the file server and the network"};
    default:
      return {ErrorCode::kStorage, "check the disk or the file server"};
  }
}

}  // namespace

Error describe(const CallFailed& failure, std::string_view action, std::string_view path) {
  const auto [code, advice] = code_and_advice(failure);
  return make_error(code, "cannot {} {} on {}: {} (in {}); {}", action, path, host_name(),
                    errno_text(failure.number), failure.call, advice);
}

struct stat status_of(const Descriptor& file) {
  struct stat found{};
  if (uninterrupted([&] { return fstat(file.get(), &found); }) != 0)
    throw CallFailed("stat", errno);
  return found;
}

void close_checked(Descriptor& file) {
  // Linux frees the number whatever close says, so it is never repeated.
  if (::close(file.release()) != 0 && errno != EINTR) throw CallFailed("close", errno);
}

Descriptor open_at(int folder, const std::string& name, int flags) {
  return Descriptor(
      uninterrupted([&] { return openat(folder, name.c_str(), flags | O_CLOEXEC, 0666); }));
}

std::size_t read_fully(const Descriptor& file, std::uint64_t offset, MutableBytes out) {
  std::size_t done = 0;
  while (done < out.size()) {
    const ssize_t count = uninterrupted([&] {
      return pread(file.get(), out.data() + done, out.size() - done,
                   static_cast<off_t>(offset + done));
    });
    if (count < 0) throw CallFailed("read", errno);
    if (count == 0) break;
    done += static_cast<std::size_t>(count);
  }
  return done;
}

void write_fully(const Descriptor& file, const ByteSource& source) {
  const FileSizeSignalHeld held;
  const std::uint64_t size = source.size();
  Appender appender(file.get(), size >= kDirectFrom);
  if (source.data() != nullptr) {
    appender.append({source.data(), size});
    return;
  }
  const PageBuffer buffer(std::min(size, round_up(kCopyChunk, source.preferred_read_size())));
  for (std::uint64_t offset = 0; offset < size; offset += buffer.bytes().size()) {
    const MutableBytes chunk = buffer.bytes().first(std::min(buffer.bytes().size(), size - offset));
    source.read_at(offset, chunk);
    appender.append(chunk);
  }
}

void write_at(const Descriptor& file, std::uint64_t offset, Bytes bytes) {
  const FileSizeSignalHeld held;
  Appender(file.get(), false, offset).append(bytes);
}

bool link_durably(const Descriptor& from_folder, const std::string& from, const Descriptor& folder,
                  const std::string& name) {
  const Descriptor file = open_at(from_folder.get(), from, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
  if (!file && errno == ENOENT) return false;
  if (!file) throw CallFailed("open", errno);
  const auto call = [&] {
    return linkat(from_folder.get(), from.c_str(), folder.get(), name.c_str(), 0);
  };
  if (uninterrupted(call) != 0) {
    const int cause = errno;
    struct stat found{};
    // NFS may have repeated a request that worked.
    const bool linked = fstatat(folder.get(), name.c_str(), &found, AT_SYMLINK_NOFOLLOW) == 0 &&
                        same_file(found, status_of(file));
    if (!linked && cause == ENOENT) return false;
    if (!linked) throw CallFailed("linkat", cause);
  }
  // Names share their times, and a purge by age would take this one with the first.
  if (futimens(file.get(), nullptr) != 0) throw CallFailed("futimens", errno);
  // The count of names is the file's own, and must not fall to none when the first one goes.
  if (uninterrupted([&] { return fsync(file.get()); }) != 0) throw CallFailed("fsync", errno);
  return true;
}

bool is_temporary(std::string_view name) {
  return name.starts_with('.') && name.ends_with(kTemporarySuffix);
}

TemporaryFile::TemporaryFile(const Descriptor& folder, std::string final_name, const Env& env)
    : folder_(folder.get()), final_name_(std::move(final_name)) {
  // Cutting a long name could split a character, which some file systems refuse. TensorBoard reads
  // any file with "tfevents" in its name.
  const bool keep = final_name_.size() <= kNameKeptInTemporary &&
                    final_name_.find("tfevents") == std::string::npos;
  name_ =
      fmt::format(".{}.{}{}", keep ? final_name_ : "file", env.random_hex(16), kTemporarySuffix);
  file_ = open_at(folder_, name_, O_WRONLY | O_CREAT | O_EXCL);
  if (!file_) throw CallFailed("open", errno);
}

TemporaryFile::~TemporaryFile() {
  // Closed first, or NFS would keep it under another name.
  file_ = Descriptor();
  if (!name_.empty()) unlinkat(folder_, name_.c_str(), 0);
}

void TemporaryFile::fill(const ByteSource& source) {
  identity_ = status_of(file_);
  write_fully(file_, source);
  close_checked(file_);
}

void TemporaryFile::fill_durably(const ByteSource& source) {
  identity_ = status_of(file_);
  write_fully(file_, source);
  // After any other failure a second fsync can pass with the data gone, so the file is given up.
  if (uninterrupted([&] { return fsync(file_.get()); }) != 0) throw CallFailed("fsync", errno);
  close_checked(file_);
}

// When NFS loses the reply to a link or rename, the repeated request fails although the first one
// worked. The file's own identity tells.
bool TemporaryFile::has_final_name() const {
  struct stat found{};
  return fstatat(folder_, final_name_.c_str(), &found, AT_SYMLINK_NOFOLLOW) == 0 &&
         same_file(found, identity_);
}

bool TemporaryFile::link() {
  const auto call = [&] { return linkat(folder_, name_.c_str(), folder_, final_name_.c_str(), 0); };
  if (uninterrupted(call) == 0) return true;
  const int cause = errno;
  // Once the temporary name has been tidied away, another file can have this one's number.
  if (has_final_name() && faccessat(folder_, name_.c_str(), F_OK, 0) == 0) return true;
  if (cause == EEXIST) return false;
  throw CallFailed("link", cause);
}

void TemporaryFile::rename() {
  const auto call = [&] { return renameat(folder_, name_.c_str(), folder_, final_name_.c_str()); };
  if (uninterrupted(call) != 0) {
    const int cause = errno;
    if (!has_final_name()) throw CallFailed("rename", cause);
  }
  name_.clear();
}

}  // namespace stepwell::posix
