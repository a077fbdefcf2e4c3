#include "base/temporary_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "base/error.h"
#include "base/hash.h"
#include "base/machine.h"

namespace stepwell {

namespace {

namespace fs = std::filesystem;

// Invalid unless the folder is this user's, and nobody else holds its lock.
Descriptor lock_folder(const fs::path& path) {
  Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  struct stat found{};
  const bool locked = folder && fstat(folder.get(), &found) == 0 && found.st_uid == geteuid() &&
                      flock(folder.get(), LOCK_EX | LOCK_NB) == 0;
  return locked ? std::move(folder) : Descriptor();
}

void remove_abandoned(const fs::path& parent, const std::string& mark) {
  std::error_code ignored;
  for (fs::directory_iterator next(parent, ignored), end; next != end; next.increment(ignored)) {
    const std::string name = next->path().filename();
    if (!name.starts_with("stepwell-") || !name.ends_with(mark)) continue;
    if (const Descriptor lock = lock_folder(next->path())) fs::remove_all(next->path(), ignored);
  }
}

}  // namespace

TemporaryFolder::TemporaryFolder(std::string_view purpose) : purpose_(purpose) {
  const fs::path parent = fs::absolute(environment_variable("TMPDIR").value_or("/tmp"));
  // Hosts that share a TMPDIR need not see each other's locks.
  const std::string mark = "." + hash_text(host_name()).hex().substr(0, 8);
  remove_abandoned(parent, mark);
  std::string pattern = parent / "stepwell-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) {
    const int cause = errno;
    refuse(pattern, cause);
  }
  path_ = pattern;
  // Only a folder that is locked gets the mark, so none in use is taken for abandoned.
  lock_ = lock_folder(path_);
  if (lock_ && rename(pattern.c_str(), (pattern + mark).c_str()) == 0) path_ += mark;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void TemporaryFolder::refuse(const std::filesystem::path& file, int cause) const {
  throw make_error(cause == ENOSPC || cause == EDQUOT ? ErrorCode::kNoSpace : ErrorCode::kFailed,
                   "cannot write {} for {}: {}; set TMPDIR to a folder with room for it",
                   file.string(), purpose_, errno_text(cause));
}

}  // namespace stepwell
