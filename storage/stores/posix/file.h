#pragma once

#include <stepwell/error.h>
#include <sys/stat.h>

#include <cerrno>
#include <exception>
#include <string>
#include <string_view>

#include "base/descriptor.h"
#include "storage/stores/store.h"

// System calls on single files, with their interruptions and short counts dealt with.
namespace stepwell::posix {

// A failed system call. It stays inside storage/posix/, where `retrying` turns it into an Error.
struct CallFailed : std::exception {
  CallFailed(const char* name, int cause) : call(name), number(cause) {}

  const char* call;
  int number;
};

// Names the action, path, host, cause and fix.
[[nodiscard]] Error describe(const CallFailed& failure, std::string_view action,
                             std::string_view path);

// ENOENT is for writers: their folder or temporary file was tidied away under them.
enum class Retry { kStale, kStaleOrVanished };

// Runs `body`, from the start again if NFS has dropped a handle that it used.
template <typename Body>
auto retrying(Retry retry, std::string_view action, std::string_view path, const Body& body) {
  constexpr int kStaleTries = 5;
  constexpr int kVanishedTries = 100;
  for (int tries = 1;; ++tries) {
    try {
      return body();
    } catch (const CallFailed& failure) {
      const bool stale = failure.number == ESTALE && tries < kStaleTries;
      const bool vanished =
          failure.number == ENOENT && retry == Retry::kStaleOrVanished && tries < kVanishedTries;
      if (!stale && !vanished) throw describe(failure, action, path);
    }
  }
}

template <typename Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

[[nodiscard]] inline bool means_absent(int number) { return number == ENOENT || number == ENOTDIR; }

[[nodiscard]] struct stat status_of(const Descriptor& file);

// NFS reports failed writes here.
void close_checked(Descriptor& file);

// Invalid on failure, with errno set. Never inherited by child processes.
[[nodiscard]] Descriptor open_at(int folder, const std::string& name, int flags);

[[nodiscard]] inline bool same_file(const struct stat& a, const struct stat& b) {
  return a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

// Returns how much it read, which is less than all only at the file's end.
[[nodiscard]] std::size_t read_fully(const Descriptor& file, std::uint64_t offset,
                                     MutableBytes out);

// Writes from the file's start; a big source bypasses the page cache where that is possible.
void write_fully(const Descriptor& file, const ByteSource& source);

void write_at(const Descriptor& file, std::uint64_t offset, Bytes bytes);

// Gives a file a second name, which is durable once its folder is synced. False if it is absent.
[[nodiscard]] bool link_durably(const Descriptor& from_folder, const std::string& from,
                                const Descriptor& folder, const std::string& name);

// Whether a name is that of a TemporaryFile.
[[nodiscard]] bool is_temporary(std::string_view name);

// A new file in `folder` that is removed with this object, unless it was renamed.
class TemporaryFile {
 public:
  TemporaryFile(const Descriptor& folder, std::string final_name, const Env& env);
  ~TemporaryFile();
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;

  // Both write the file and close it.
  void fill(const ByteSource& source);
  void fill_durably(const ByteSource& source);

  // Gives the file its final name too, and returns false if that is taken.
  [[nodiscard]] bool link();
  void rename();

 private:
  [[nodiscard]] bool has_final_name() const;

  int folder_;
  std::string final_name_;
  std::string name_;
  Descriptor file_;
  struct stat identity_{};
};

}  // namespace stepwell::posix
