#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/descriptor.h"

namespace stepwell {

// A new folder in TMPDIR, which goes with this object, or if the process is killed, when the user's
// next one is made on this host.
class TemporaryFolder {
 public:
  // `purpose`, such as "a local copy of a checkpoint", is for the error.
  explicit TemporaryFolder(std::string_view purpose);
  ~TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  // Throws for the errno `cause` of a failed write to `file` in this folder.
  [[noreturn]] void refuse(const std::filesystem::path& file, int cause) const;

 private:
  std::string purpose_;
  std::filesystem::path path_;
  Descriptor lock_;
};

}  // namespace stepwell
